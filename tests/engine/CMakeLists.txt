millrace_test(engine generator_test.cc memory_plan_test.cc sampler_test.cc)
target_link_libraries(engine_test PRIVATE model_support)
