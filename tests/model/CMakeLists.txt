millrace_test(model
  SOURCES exactness_test.cc failure_test.cc golden_test.cc relay_test.cc streaming_test.cc
  LIBRARIES model_support)
