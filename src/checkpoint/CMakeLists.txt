millrace_layer(checkpoint
  SOURCES catalogue.cc config.cc config_section.cc layout.cc model_folder.cc safetensors.cc
  USES base
  LIBRARIES nlohmann_json::nlohmann_json)
