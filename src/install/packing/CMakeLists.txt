millrace_layer(packing
  SOURCES matrix_converter.cc pack_trunk.cc pack_writer.cc part_targets.cc
  USES compute placement reading)
