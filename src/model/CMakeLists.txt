millrace_layer(model
  SOURCES
    branches.cc expert_relay.cc expert_supply.cc gpu_expert_cache.cc model.cc routing.cc sequence.cc trunk.cc
    trunk_layout.cc wide_matrices.cc
  USES compute reading)
