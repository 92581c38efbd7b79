millrace_layer(model
  SOURCES
    attention.cc expert_relay.cc expert_supply.cc feed_forward.cc gpu_expert_cache.cc model.cc routing.cc sequence.cc
    tile_stream.cc trunk.cc trunk_layout.cc weight_loading.cc wide_matrices.cc
  USES compute reading)
