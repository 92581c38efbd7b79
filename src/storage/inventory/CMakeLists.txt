target_sources(millrace_storage PRIVATE
  difference.cc
  drive_search.cc
  inventory.cc
  learned_checksums.cc
  mirrors.cc
  owner.cc
  published.cc
  recovery.cc
  shard_changes.cc
  verdicts.cc)
