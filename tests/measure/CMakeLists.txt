millrace_test(measure
  analysis_test.cc floor_test.cc full_depth_test.cc sample_test.cc stand_in_test.cc topology_test.cc)
target_link_libraries(measure_test PRIVATE model_support)
