millrace_layer(emulation
  SOURCES emulated_drive.cc
  USES placement reading)
