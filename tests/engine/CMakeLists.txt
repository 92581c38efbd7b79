millrace_test(engine
  SOURCES
    batch_test.cc budgets_test.cc devices_test.cc drafts_test.cc grammar_test.cc hosts_test.cc memory_plan_test.cc
    prefixes_test.cc sampler_test.cc scheduler_test.cc sealed_blobs_test.cc time_left_test.cc
    drafts/models_test.cc drafts/speculator_test.cc drafts/windowed_test.cc
    images/pictures_test.cc images/prompts_test.cc
    text/chat_test.cc text/json_test.cc text/reply_parser_test.cc text/tokenizer_test.cc
  LIBRARIES millrace_engine model_support)

if(MILLRACE_HAS_VULKAN)
  target_sources(engine_test PRIVATE vulkan_test.cc)
endif()
