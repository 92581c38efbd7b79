millrace_layer(reading
  SOURCES
    buffer_pool.cc cache_policy.cc downloading_map.cc expert_fetcher.cc expert_stream.cc fetch.cc kept_experts.cc
    originals.cc pack_search.cc packed_model.cc range_reader.cc read_ahead_advisor.cc read_counters.cc
    read_dispatcher.cc read_outcomes.cc read_scheduler.cc stored_map.cc stored_model.cc tile_reader.cc
  USES drives inventory)
