millrace_test(histories histories_test.cc household.cc hub_process.cc writers_test.cc ../install/placement/rig.cc
  USES doctor)
target_link_libraries(histories_test PRIVATE model_support)
target_compile_options(histories_test PRIVATE -O1)
