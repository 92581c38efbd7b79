pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

millrace_layer(drafts
  SOURCES
    acceptance.cc copy_drafter.cc dense_layers.cc draft_weights.cc dspark.cc dspark_config.cc pass_cost.cc
    qwen_config.cc qwen_drafter.cc qwen_model.cc qwen_tokenizer.cc speculator.cc
  USES model text
  LIBRARIES PkgConfig::UTF8PROC)
