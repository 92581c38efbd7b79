millrace_layer(measure
  SOURCES ceilings.cc drive_rate.cc drive_sample.cc floor.cc route_generator.cc
  USES engine)
