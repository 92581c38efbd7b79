millrace_layer(engine
  SOURCES engine.cc generator.cc implied_catalogue.cc memory_plan.cc sampler.cc
  USES model)
