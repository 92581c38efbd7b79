millrace_layer(engine
  SOURCES
    continuation.cc device.cc draft_plan.cc engine.cc implied_catalogue.cc memory_plan.cc sampler.cc scheduler.cc
  USES drafts prefixes)
