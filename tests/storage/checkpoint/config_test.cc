#include "storage/checkpoint/config.h"

#include "measure/synth/synth.h"
#include "storage/checkpoint/vision_config.h"
#include "support/files.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// The released config in which `key`, new or not, has this JSON value. An empty value takes the key out.
std::string config_with(const std::string& key, const std::string& value,
                        std::string text = format_config(released_config())) {
  const std::string label = "\"" + key + "\": ";
  const size_t at = text.rfind(label);
  if (at == std::string::npos) return text.insert(text.find("\"hidden_size\""), label + value + ",");
  text.insert(at + 1, "_");
  return value.empty() ? text : text.insert(at, label + value + ",");
}

std::string error_with(const std::string& key, const std::string& value) {
  return error_of([&] { parse_config(config_with(key, value), "config.json"); });
}

TEST(Config, ReadsEverySize) {
  constexpr auto kKda = AttentionKind::kKda;
  constexpr auto kMla = AttentionKind::kMla;
  const ModelConfig odd = read_config(golden_path("odd"));
  EXPECT_EQ(odd, (ModelConfig{160,
                              512,
                              1048576,
                              {kKda, kKda, kKda, kMla, kKda, kMla},
                              1,
                              224,
                              3,
                              1e-5F,
                              4,
                              25,
                              {5, 64, 4, -5},
                              {3, 96, 160, 64, 32, 32},
                              {40, 16, 2, 96, 160, 1},
                              {258}}));
}

TEST(Config, ReadsTheReleasedFile) {
  const auto folder = released_files();
  if (!folder) GTEST_SKIP() << "set MILLRACE_K3_FILES";
  EXPECT_EQ(read_config(*folder), released_config());
}

TEST(Config, RefusesAnotherForwardPassByItsKey) {
  const std::vector<std::pair<std::string, std::string>> cases = {{"num_expert_group", "8"},
                                                                  {"topk_group", "4"},
                                                                  {"topk_method", R"("greedy")"},
                                                                  {"moe_router_activation_func", R"("softmax")"},
                                                                  {"moe_renormalize", "false"},
                                                                  {"moe_layer_freq", "2"},
                                                                  {"mla_use_nope", "false"},
                                                                  {"mla_use_nope", ""},
                                                                  {"mla_use_output_gate", "false"},
                                                                  {"use_full_rank_gate", "false"},
                                                                  {"use_full_rank_gate", ""},
                                                                  {"latent_moe_use_norm", "false"},
                                                                  {"hidden_act", R"("silu")"},
                                                                  {"tie_word_embeddings", "true"},
                                                                  {"num_key_value_heads", "8"},
                                                                  {"model_type", R"("llama")"},
                                                                  {"quantization_config", ""},
                                                                  {"quant_method", R"("awq")"},
                                                                  {"format", R"("nvfp4-pack-quantized")"},
                                                                  {"num_bits", "8"},
                                                                  {"group_size", "16"},
                                                                  {"type", R"("int")"},
                                                                  {"index_topk", "2048"},
                                                                  {"indexer_n_heads", "64"},
                                                                  {"sliding_window", "4096"},
                                                                  {"attention_bias", "true"},
                                                                  {"rope_scaling", R"({"type": "yarn"})"},
                                                                  {"rope_parameters", R"({"rope_type": "yarn"})"},
                                                                  {"num_nextn_predict_layers", "1"},
                                                                  {"final_logit_softcapping", "30.0"},
                                                                  {"pruned_heads", R"({"1": [2]})"},
                                                                  {"text_config", ""}};
  for (const auto& [key, value] : cases) {
    EXPECT_THAT(error_with(key, value), AllOf(HasSubstr(key), HasSubstr("use a Kimi K3 checkpoint"))) << value;
  }
}

TEST(Config, ReadsAnIndexerAndRefusesAnyOtherKindByItsKey) {
  EXPECT_EQ(read_config(golden_path("k3.1")).indexer, (IndexerConfig{4, 32, 8}));
  const ModelConfig pro = released_config(ModelFamily::kK31Pro);
  const std::string text = format_config(pro);
  EXPECT_EQ(parse_config(text, ""), pro);
  const auto error_in = [](const std::string& json) { return error_of([&] { parse_config(json, "config.json"); }); };
  const auto replaced = [&](const std::string& from, const std::string& to) {
    return std::string(text).replace(text.find(from), from.size(), to);
  };
  for (const auto& [key, value] : std::vector<std::pair<std::string, std::string>>{{"dsa_layers", "[4, 8]"},
                                                                                   {"dsa_layers", ""},
                                                                                   {"index_num_heads", "0"},
                                                                                   {"index_head_dim", "0"},
                                                                                   {"index_topk", "0"},
                                                                                   {"index_topk", ""},
                                                                                   {"index_k_norm_type", R"("rms")"},
                                                                                   {"index_rope_dim", "64"},
                                                                                   {"index_rope_dim", ""},
                                                                                   {"index_topk_freq", "4"},
                                                                                   {"index_skip_topk_offset", "0"},
                                                                                   {"dsa_config", ""}}) {
    EXPECT_THAT(error_in(config_with(key, value, text)), HasSubstr("." + key)) << value;
  }
  EXPECT_THAT(error_in(replaced(R"("index_topk")", R"("local_window": 0, "index_topk")")), HasSubstr("local_window"));
  EXPECT_THAT(error_in(replaced(R"("kimi_k31")", R"("kimi_k3")")), HasSubstr("dsa_config"));
}

TEST(VisionConfig, ReadsTheReleasedTower) {
  if (!released_files()) GTEST_SKIP() << "set MILLRACE_K3_FILES";
  const TemporaryFolder folder;
  fs::copy(*released_files() / "config.json", folder.path());
  write_bytes(folder / kPreprocessorConfigName, format_preprocessor_config(released_config()));
  EXPECT_EQ(read_vision_config(folder.path()), released_vision_config(released_config()));
}

TEST(VisionConfig, RefusesAnotherTowerOrPreprocessingByItsKey) {
  const TemporaryFolder folder;
  const auto error_in = [&](const char* file, const std::string& key, const std::string& value) {
    for (const std::string_view name : {std::string_view("config.json"), kPreprocessorConfigName}) {
      const std::string text = read_bytes(golden_path("vision") / name);
      write_bytes(folder / name, name == file ? config_with(key, value, text) : text);
    }
    return error_of([&] { read_vision_config(folder.path()); });
  };
  EXPECT_EQ(error_in("config.json", "activation_func", R"("relu")"), "no error");
  using Cases = std::vector<std::pair<std::string, std::string>>;
  for (const auto& [key, value] : Cases{{"norm_type", R"("layernorm")"},
                                        {"merge_type", R"("mean")"},
                                        {"mm_projector_type", R"("mlp")"},
                                        {"pos_emb_interpolation_mode", R"("bicubic")"},
                                        {"attn_bias", "true"},
                                        {"linear_bias", ""},
                                        {"merge_kernel_size", "[3, 3]"},
                                        {"qkv_hidden_size", "90"},
                                        {"text_hidden_size", "7168"},
                                        {"media_placeholder_token_id", "512"}}) {
    EXPECT_THAT(error_in("config.json", key, value), HasSubstr(key)) << value;
  }
  for (const auto& [key, value] : Cases{{"patch_size", "16"},
                                        {"fixed_output_tokens", "256"},
                                        {"transparent_bg_fill_stage", R"("before_resize")"},
                                        {"pattern", R"("white")"},
                                        {"image_std", "[0, 0, 0]"},
                                        {"in_patch_limit", "0"}}) {
    EXPECT_THAT(error_in("preprocessor_config.json", key, value), HasSubstr(key)) << value;
  }
}

TEST(Config, IgnoresBoilerplate) {
  const std::vector<std::pair<std::string, std::string>> cases = {{"transformers_version", R"("9.0")"},
                                                                  {"_attn_implementation", R"("eager")"},
                                                                  {"attention_dropout", "0.1"},
                                                                  {"attention_bias", "false"},
                                                                  {"rope_theta", "10000.0"},
                                                                  {"rope_scaling", "null"},
                                                                  {"output_attentions", "true"},
                                                                  {"rope_parameters", R"({"rope_type": "default"})"},
                                                                  {"converted_by", R"("a script")"},
                                                                  {"moe_layer_freq", ""}};
  for (const auto& [key, value] : cases) {
    EXPECT_EQ(parse_config(config_with(key, value), "config.json"), released_config()) << key;
  }
}

TEST(Config, RejectsEveryBadSize) {
  for (const char* key : {"hidden_size",
                          "vocab_size",
                          "max_position_embeddings",
                          "num_hidden_layers",
                          "intermediate_size",
                          "attn_res_block_size",
                          "num_heads",
                          "head_dim",
                          "short_conv_kernel_size",
                          "num_attention_heads",
                          "q_lora_rank",
                          "kv_lora_rank",
                          "qk_nope_head_dim",
                          "qk_rope_head_dim",
                          "v_head_dim",
                          "num_experts",
                          "num_experts_per_token",
                          "num_shared_experts",
                          "routed_expert_hidden_size",
                          "moe_intermediate_size"}) {
    for (const char* value : {"", "null", "0", "-32", "32.5", "true", R"("32")", "[32]", "4294967328", "1e30"}) {
      EXPECT_THAT(error_with(key, value),
                  AllOf(HasSubstr(key + std::string("' is")), HasSubstr("whole number from 1 to")))
          << value;
    }
  }
  for (const char* key : {"rms_norm_eps", "activation_situ_beta", "activation_situ_linear_beta",
                          "routed_scaling_factor", "gate_lower_bound"}) {
    for (const char* value : {"", "0", "1e300", "-1e300", R"("1")"}) {
      EXPECT_THAT(error_with(key, value), AllOf(HasSubstr(key), HasSubstr("must be a number from"))) << value;
    }
  }
}

TEST(Config, RejectsSizesThatDoNotFitTogether) {
  EXPECT_THAT(error_with("num_experts_per_token", "897"), HasSubstr("is 897, but num_experts is only 896"));
  EXPECT_THAT(error_with("moe_intermediate_size", "48"), HasSubstr("multiple of 32"));
  EXPECT_THAT(error_with("routed_expert_hidden_size", "48"), HasSubstr("multiple of 32"));
  EXPECT_THAT(error_with("num_shared_experts", "86"), HasSubstr("from 1 to 85"));
  EXPECT_THAT(error_with("full_attn_layers", "[4, 5]"), HasSubstr("layer 5 appears twice"));
  EXPECT_THAT(error_with("full_attn_layers", "[4]"), HasSubstr("has layer 8"));
  EXPECT_THAT(error_with("kda_layers", "[0, 1]"), HasSubstr("entry 0 is not a whole number from 1 to 93"));
  EXPECT_THAT(error_with("kda_layers", "[94]"), HasSubstr("entry 94"));
  EXPECT_THAT(error_with("eos_token_id", "163840"), HasSubstr("from 0 to 163839"));
  EXPECT_EQ(parse_config(config_with("first_k_dense_replace", "100"), "config.json").dense_layers, 93U);
}

TEST(Config, SurvivesTextThatIsNoConfig) {
  const auto error_for = [](const std::string& text) { return error_of([&] { parse_config(text, "config.json"); }); };
  EXPECT_THAT(error_for(""), HasSubstr("not valid JSON at line 1"));
  EXPECT_THAT(error_for("{\n\"a\": 1,\n}"), HasSubstr("not valid JSON at line 3"));
  EXPECT_THAT(error_for("[]"), HasSubstr("does not hold a JSON object"));
  EXPECT_THAT(error_for(R"({"a": 1e999})"), HasSubstr("too large"));
  const std::string deep = std::string(200000, '[') + std::string(200000, ']');
  for (const char* key : {"hidden_size", "hidden_act", "kda_layers", "index_topk"}) {
    EXPECT_THAT(error_with(key, deep), HasSubstr("is a list"));
  }
}

TEST(Config, ReadsWindowsFilesAndGathersStopTokens) {
  const TemporaryFolder folder;
  std::string saved = "\xef\xbb\xbf";
  for (const char character : config_with("eos_token_id", "9"))
    saved += character == '\n' ? "\r\n" : std::string(1, character);
  write_bytes(folder / "config.json", saved);
  EXPECT_THAT(read_config(folder.path()).stop_tokens, ElementsAre(9, 163586));
  write_bytes(folder / "generation_config.json", "\xef\xbb\xbf{\r\n\"eos_token_id\": [163586, 7]}\r\n");
  EXPECT_THAT(read_config(folder.path()).stop_tokens, ElementsAre(7, 9, 163586));
  write_bytes(folder / "generation_config.json", "{");
  EXPECT_THAT(error_of([&] { read_config(folder.path()); }), HasSubstr("generation_config.json' is not valid JSON"));
}

TEST(Config, TakesAdviceOnSamplingFromTheGenerationConfigAlone) {
  const TemporaryFolder folder;
  write_bytes(folder / "config.json", config_with("do_sample", "false"));
  const auto advice_of = [&](std::string_view text) {
    write_bytes(folder / "generation_config.json", text);
    return read_config(folder.path()).sampling;
  };
  EXPECT_EQ(advice_of(R"({"top_p": null, "do_sample": true})"), SamplingAdvice());
  EXPECT_EQ(advice_of(R"({"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1})"),
            SamplingAdvice({0.6, 20, 0.9, 0.1}));
  EXPECT_EQ(advice_of(R"({"temperature": 0.6, "do_sample": false})").temperature, 0);
  EXPECT_THAT(error_of([&] { advice_of(R"({"top_p": 95})"); }), HasSubstr("'top_p' is 95, but it must be"));
  EXPECT_THAT(error_of([&] { advice_of(R"({"do_sample": "no"})"); }), HasSubstr("must be true or false"));
}

TEST(Config, ExplainsAWrongModelRoot) {
  const TemporaryFolder folder;
  const auto error_for = [](const fs::path& root) { return error_of([&] { read_config(root); }); };
  EXPECT_THAT(error_for(folder / "none"), HasSubstr("does not exist; point --model-root"));
  EXPECT_THAT(error_for(golden_path("tiny/config.json")), HasSubstr("is not a folder"));
  EXPECT_THAT(error_for(folder.path()), HasSubstr("has no config.json"));
  fs::create_directory(folder / "snapshots");
  EXPECT_THAT(error_for(folder.path()), HasSubstr("is a Hub cache"));
  fs::create_symlink("../blobs/gone", folder / "config.json");
  EXPECT_THAT(error_for(folder.path()), HasSubstr("is a link to '../blobs/gone'"));
}

}  // namespace
}  // namespace millrace
