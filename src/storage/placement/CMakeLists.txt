target_sources(millrace_storage PRIVATE
  checksum_table.cc
  copier.cc
  disk_access.cc
  drive_folder.cc
  drive_space.cc
  extent_grid.cc
  extent_io.cc
  index.cc
  locks.cc
  manifest.cc
  mover.cc
  place.cc
  placement_files.cc
  planner.cc
  record.cc
  restore.cc
  shares.cc)
