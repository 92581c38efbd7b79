millrace_layer(executor
  SOURCES
    division.cc executor.cc expert_relay.cc expert_supply.cc gpu_expert_cache.cc held_reads.cc remote_tiles.cc
    side_experts.cc side_work.cc tile_stream.cc trunk_layout.cc wide_matrices.cc
  USES compute hosts reading)
