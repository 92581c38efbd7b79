millrace_layer(engine
  SOURCES continuation.cc draft_plan.cc engine.cc generation.cc memory_plan.cc processors.cc scheduler.cc
  USES drafts prefixes)
