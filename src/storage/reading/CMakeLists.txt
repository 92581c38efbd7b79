millrace_layer(reading
  SOURCES
    buffer_pool.cc cache_policy.cc downloading_map.cc expert_stream.cc kept_experts.cc packed_model.cc range_reader.cc
    read_counters.cc read_dispatcher.cc read_scheduler.cc share.cc stored_model.cc tower_files.cc
  USES drives inventory)
