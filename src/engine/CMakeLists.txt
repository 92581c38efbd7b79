millrace_layer(engine
  SOURCES engine.cc generator.cc memory_plan.cc sampler.cc
  USES model)
