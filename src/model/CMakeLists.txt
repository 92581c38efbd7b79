millrace_layer(model
  SOURCES attention.cc feed_forward.cc model.cc sequence.cc trunk.cc
  USES backend storage)
