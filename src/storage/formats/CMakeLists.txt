millrace_layer(formats
  SOURCES
    checksum_table.cc drive_folder.cc extent_grid.cc extent_io.cc locks.cc manifest.cc pack_file.cc scale_codec.cc
    usage_counts.cc
  USES checkpoint)
