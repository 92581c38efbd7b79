millrace_layer(measure
  SOURCES
    benchmark.cc ceilings.cc draft_trial.cc drive_analysis.cc drive_rate.cc drive_report.cc drive_sample.cc
    drive_survey.cc drive_topology.cc floor.cc full_depth.cc full_depth_cases.cc model_drives.cc prediction.cc
    read_trial.cc route_generator.cc route_table.cc stand_in.cc stand_in_weights.cc workload.cc
  USES emulation engine synth)
