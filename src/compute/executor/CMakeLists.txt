millrace_layer(executor
  SOURCES executor.cc expert_relay.cc expert_supply.cc gpu_expert_cache.cc trunk_layout.cc wide_matrices.cc
  USES compute reading)
