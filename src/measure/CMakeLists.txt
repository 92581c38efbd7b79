millrace_layer(measure
  SOURCES
    benchmark.cc
    ceilings.cc
    drive_analysis.cc
    drive_rate.cc
    drive_report.cc
    drive_sample.cc
    drive_survey.cc
    drive_topology.cc
    floor.cc
    model_drives.cc
    route_generator.cc
    workload.cc
  USES engine)
