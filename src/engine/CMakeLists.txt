millrace_layer(engine
  SOURCES
    batch_plan.cc continuation.cc device_choice.cc draft_plan.cc engine.cc generation.cc gpu_trials.cc
    guided_drafts.cc helper.cc helper_engine.cc memory_plan.cc processors.cc scheduler.cc
  USES drafts grammar images prefixes vulkan)
