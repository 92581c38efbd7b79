millrace_layer(emulation
  SOURCES emulated_drive.cc emulated_striping.cc memory_drives.cc
  USES placement reading)
