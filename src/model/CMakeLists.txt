millrace_layer(model
  SOURCES branches.cc model.cc routing.cc sequence.cc trunk.cc
  USES executor)
