millrace_layer(checkpoint
  SOURCES
    catalogue.cc config.cc deltafin.cc layout.cc model_folder.cc origin.cc safetensors.cc shard_folder.cc
    vision_config.cc
  USES base
  LIBRARIES nlohmann_json::nlohmann_json)
