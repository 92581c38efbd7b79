millrace_layer(model
  SOURCES branches.cc model.cc sequence.cc trunk.cc
  USES executor)
