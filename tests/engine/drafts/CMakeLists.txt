millrace_test(drafts models_test.cc speculator_test.cc)
target_link_libraries(drafts_test PRIVATE model_support)
