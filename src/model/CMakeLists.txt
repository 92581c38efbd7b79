millrace_layer(model
  SOURCES branches.cc model.cc sequence.cc state_relay.cc trunk.cc
  USES executor)
