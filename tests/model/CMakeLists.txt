millrace_test(model exactness_test.cc failure_test.cc golden_test.cc relay_test.cc streaming_test.cc)
target_link_libraries(model_test PRIVATE model_support)
