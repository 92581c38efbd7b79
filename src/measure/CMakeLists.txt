millrace_layer(measure
  SOURCES
    benchmark.cc draft_trial.cc drive_rate.cc drive_report.cc drive_sample.cc drive_survey.cc drive_topology.cc floor.cc
    forecast.cc full_depth.cc group_model.cc machines.cc outlook.cc prediction.cc route_generator.cc stand_in.cc
    workload.cc
  USES emulation engine synth)
