millrace_layer(measure
  SOURCES ceilings.cc floor.cc
  USES engine)
