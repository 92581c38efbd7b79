millrace_layer(removal
  SOURCES drive_folders.cc file_group.cc footprint.cc remove.cc
  USES placement reading)
