millrace_layer(model
  SOURCES attention.cc expert_relay.cc expert_supply.cc feed_forward.cc gpu_expert_cache.cc model.cc routing.cc sequence.cc trunk.cc
  USES backend storage)
