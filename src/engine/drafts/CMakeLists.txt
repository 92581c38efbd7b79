pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

millrace_layer(drafts
  SOURCES
    dense_layers.cc drafter.cc dspark.cc dspark_config.cc dspark_latent.cc dspark_windowed.cc qwen_drafter.cc
    qwen_model.cc speculator.cc
  USES model text
  LIBRARIES PkgConfig::UTF8PROC)
