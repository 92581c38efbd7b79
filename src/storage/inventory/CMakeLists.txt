millrace_layer(inventory
  SOURCES difference.cc drive_search.cc inventory.cc learned_checksums.cc mirrors.cc published.cc recovery.cc
  USES formats hub)
