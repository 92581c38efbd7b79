millrace_layer(model
  SOURCES attention.cc feed_forward.cc model.cc routing.cc sequence.cc trunk.cc
  USES backend storage)
