add_executable(drives_test analysis_test.cc sample_test.cc topology_test.cc)
target_link_libraries(drives_test PRIVATE millrace_measure test_support)
target_compile_options(drives_test PRIVATE -O0)
gtest_discover_tests(drives_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 900)
