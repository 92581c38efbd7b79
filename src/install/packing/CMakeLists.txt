millrace_layer(packing
  SOURCES pack_trunk.cc pack_writer.cc
  USES compute placement reading)
