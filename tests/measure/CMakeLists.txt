millrace_test(measure
  SOURCES analysis_test.cc floor_test.cc full_depth_test.cc sample_test.cc stand_in_test.cc synth_test.cc topology_test.cc
  LIBRARIES millrace_measure model_support)
