millrace_layer(engine
  SOURCES device.cc engine.cc generator.cc implied_catalogue.cc memory_plan.cc sampler.cc
  USES model)
