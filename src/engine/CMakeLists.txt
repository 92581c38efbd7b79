millrace_layer(engine
  SOURCES
    continuation.cc
    device.cc
    draft_plan.cc
    engine.cc
    generator.cc
    implied_catalogue.cc
    memory_plan.cc
    sampler.cc
  USES draft prefixes)
