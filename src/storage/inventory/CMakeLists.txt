millrace_layer(inventory
  SOURCES
    difference.cc drive_search.cc inventory.cc learned_checksums.cc mirrors.cc owner.cc published.cc recovery.cc
    shard_changes.cc verdicts.cc
  USES formats hub)
