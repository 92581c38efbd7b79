millrace_test(measure analysis_test.cc floor_test.cc sample_test.cc topology_test.cc)
