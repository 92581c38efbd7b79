millrace_test(reading drive_test.cc rig.cc scale_codec_test.cc scheduler_test.cc stream_test.cc
  USES emulation synth)

add_executable(cache_test policy_test.cc routes_test.cc usage_counts_test.cc)
target_link_libraries(cache_test PRIVATE cache_study test_support)
target_compile_definitions(cache_test PRIVATE
  MILLRACE_USAGE_SAMPLE="${PROJECT_SOURCE_DIR}/tests/data/formats/usage-1/sample.counts")
target_compile_options(cache_test PRIVATE -O0)
gtest_discover_tests(cache_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 900)
