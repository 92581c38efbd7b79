millrace_test(draft models_test.cc speculator_test.cc
  USES drafts)
target_link_libraries(draft_test PRIVATE model_support)
