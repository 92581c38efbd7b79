millrace_layer(formats
  SOURCES checksum_table.cc extents.cc known_roots.cc locks.cc manifest.cc pack_file.cc scale_codec.cc usage_counts.cc
  USES checkpoint)
