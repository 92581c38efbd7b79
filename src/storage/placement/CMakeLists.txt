target_sources(millrace_storage PRIVATE
  ../emulated_striping.cc
  checksum_table.cc
  drive_folder.cc
  extent_grid.cc
  extent_io.cc
  locks.cc
  manifest.cc
  planner.cc
  record.cc
  shares.cc)
