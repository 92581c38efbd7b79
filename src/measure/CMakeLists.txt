millrace_layer(measure
  SOURCES ceilings.cc drive_rate.cc drive_sample.cc floor.cc route_generator.cc
    drive_analysis.cc drive_report.cc drive_survey.cc drive_topology.cc
  USES engine)
