millrace_test(engine budgets_test.cc drafts_test.cc memory_plan_test.cc prefixes_test.cc sampler_test.cc
  scheduler_test.cc)
target_link_libraries(engine_test PRIVATE model_support)
