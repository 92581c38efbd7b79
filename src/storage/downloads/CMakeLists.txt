target_sources(millrace_storage PRIVATE
  downloading_map.cc
  expert_fetcher.cc
  kept_experts.cc)
