millrace_layer(measure
  SOURCES ceilings.cc floor.cc route_generator.cc
  USES engine)
