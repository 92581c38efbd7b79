#include "storage/checkpoint/config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

using Json = nlohmann::json;

constexpr const char* kQuantizationFormat = "mxfp4-pack-quantized";

void check_quantization(ConfigSection quantization) {
  quantization.expect("quant_method", "compressed-tensors");
  quantization.expect("format", kQuantizationFormat);
  quantization.expect("kv_cache_scheme", nullptr);
  for (const char* key : {"sparsity_config", "transform_config"}) {
    if (quantization.has(key) && !quantization.section(key).keys().empty()) quantization.expect(key, nullptr);
  }
  ConfigSection groups = quantization.section("config_groups");
  for (const std::string& name : groups.keys()) {
    ConfigSection group = groups.section(name);
    group.expect_if_present("format", kQuantizationFormat);
    group.expect("input_activations", nullptr);
    group.expect("output_activations", nullptr);
    ConfigSection weights = group.section("weights");
    weights.expect("type", "float");
    weights.expect("num_bits", 4);
    weights.expect("group_size", kColumnsPerScale);
    weights.expect_if_present("strategy", "group");
    weights.expect_if_present("symmetric", true);
    weights.expect_if_present("dynamic", false);
    weights.expect_if_present("scale_dtype", "torch.uint8");
    weights.expect("actorder", nullptr);
    weights.expect("block_structure", nullptr);
  }
}

// The keys that must be there are those whose absence selects another forward pass.
void check_forward_pass(ConfigSection& text) {
  text.expect_if_present("model_type", "kimi_linear");
  text.expect("hidden_act", "situ");
  text.expect("mla_use_nope", true);
  text.expect("mla_use_output_gate", true);
  text.expect("latent_moe_use_norm", true);
  text.expect_if_present("moe_router_activation_func", "sigmoid");
  text.expect_if_present("moe_renormalize", true);
  text.expect_if_present("moe_layer_freq", 1);
  text.expect_if_present("num_expert_group", 1);
  text.expect_if_present("topk_group", 1);
  text.expect_if_present("topk_method", "noaux_tc");
  text.expect_if_present("num_nextn_predict_layers", 0);
  text.expect_if_present("tie_word_embeddings", false);
  text.expect_if_present("is_encoder_decoder", false);
  if (text.has("pruned_heads") && !text.section("pruned_heads").keys().empty()) text.expect("pruned_heads", nullptr);
  if (text.has("rope_parameters")) text.section("rope_parameters").expect_if_present("rope_type", "default");
  // These have no effect with one expert group, no rotation and no training.
  text.ignore({"use_grouped_topk", "rope_theta", "router_aux_loss_coef", "attn_implementation"});
  check_quantization(text.section("quantization_config"));
}

// A count of heads or experts that together make one vector.
size_t read_count(ConfigSection& section, const std::string& key, size_t highest, size_t width_of_each) {
  return section.whole_number(key, 1, std::min(highest, kMaxWidth / width_of_each));
}

size_t read_mxfp4_width(ConfigSection& text, const std::string& key) {
  const size_t width = text.whole_number(key, 1, kMaxWidth);
  if (width % kColumnsPerScale != 0) text.reject(key, fmt::format("MXFP4 needs a multiple of {}", kColumnsPerScale));
  return width;
}

std::vector<AttentionKind> read_attention(ConfigSection& linear, size_t layers) {
  std::vector<AttentionKind> kinds(layers);
  std::vector<bool> listed(layers);
  const auto read_list = [&](const char* key, AttentionKind kind) {
    for (const size_t number : linear.whole_numbers(key, 1, layers)) {
      if (listed[number - 1]) {
        linear.reject(key, fmt::format("layer {} appears twice in kda_layers and full_attn_layers", number));
      }
      listed[number - 1] = true;
      kinds[number - 1] = kind;
    }
  };
  read_list("kda_layers", AttentionKind::kKda);
  read_list("full_attn_layers", AttentionKind::kMla);
  if (const auto gap = std::find(listed.begin(), listed.end(), false); gap != listed.end()) {
    linear.reject("kda_layers", fmt::format("neither it nor full_attn_layers has layer {} (num_hidden_layers is {})",
                                            gap - listed.begin() + 1, layers));
  }
  return kinds;
}

KdaConfig read_kda(ConfigSection& linear) {
  linear.expect("use_full_rank_gate", true);
  KdaConfig kda;
  kda.head_width = linear.whole_number("head_dim", 1, kMaxHeadWidth);
  kda.heads = read_count(linear, "num_heads", kMaxHeads, kda.head_width);
  kda.conv_taps = linear.whole_number("short_conv_kernel_size", 1, kMaxConvTaps);
  kda.gate_lower_bound = linear.real_number("gate_lower_bound", -80, -1e-6);
  return kda;
}

MlaConfig read_mla(ConfigSection& text) {
  MlaConfig mla;
  mla.query_rank = text.whole_number("q_lora_rank", 1, kMaxWidth);
  mla.key_width = text.whole_number("qk_nope_head_dim", 1, kMaxHeadWidth);
  mla.shared_key_width = text.whole_number("qk_rope_head_dim", 1, kMaxHeadWidth);
  mla.value_width = text.whole_number("v_head_dim", 1, kMaxHeadWidth);
  mla.latent_width = text.whole_number("kv_lora_rank", 1, kMaxWidth - mla.shared_key_width);
  mla.heads = read_count(text, "num_attention_heads", kMaxHeads,
                         mla.key_width + std::max(mla.shared_key_width, mla.value_width));
  text.expect_if_present("num_key_value_heads", mla.heads);
  return mla;
}

IndexerConfig read_indexer(ConfigSection dsa, const ModelConfig& config) {
  std::vector<size_t> mla_numbers;
  for (size_t layer = 0; layer < config.layers(); ++layer) {
    if (config.attention[layer] == AttentionKind::kMla) mla_numbers.push_back(layer + 1);
  }
  std::vector<size_t> numbers = dsa.whole_numbers("dsa_layers", 1, config.layers());
  std::ranges::sort(numbers);
  if (!dsa.has("dsa_layers") || numbers != mla_numbers) dsa.refuse("dsa_layers", "it must equal full_attn_layers");
  dsa.expect("index_k_norm_type", "layernorm");
  dsa.expect("index_rope_dim", 0);
  dsa.expect("index_topk_freq", 1);
  dsa.expect("index_skip_topk_offset", 1);
  IndexerConfig indexer;
  indexer.head_width = dsa.whole_number("index_head_dim", 1, kMaxHeadWidth);
  indexer.heads = read_count(dsa, "index_num_heads", kMaxHeads, indexer.head_width);
  indexer.chosen_positions = dsa.whole_number("index_topk", 1, kMaxPositions);
  dsa.refuse_unknown_keys();
  return indexer;
}

MoeConfig read_moe(ConfigSection& text) {
  MoeConfig moe;
  moe.experts = text.whole_number("num_experts", 1, kMaxExperts);
  moe.experts_per_token = text.whole_number("num_experts_per_token", 1, kMaxExperts);
  if (moe.experts_per_token > moe.experts) {
    text.reject("num_experts_per_token", fmt::format("num_experts is only {}", moe.experts));
  }
  moe.latent_width = read_mxfp4_width(text, "routed_expert_hidden_size");
  moe.inner_width = read_mxfp4_width(text, "moe_intermediate_size");
  moe.shared_experts = read_count(text, "num_shared_experts", kMaxExperts, moe.inner_width);
  moe.scaling_factor = text.real_number("routed_scaling_factor", 1e-6, 1e6);
  return moe;
}

void add_stop_tokens(ConfigSection& section, ModelConfig& config) {
  std::vector<TokenId>& tokens = config.stop_tokens;
  for (const size_t id : section.whole_numbers("eos_token_id", 0, config.vocab_size - 1)) {
    tokens.push_back(static_cast<TokenId>(id));
  }
  std::sort(tokens.begin(), tokens.end());
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
}

SamplingAdvice read_sampling_advice(ConfigSection& generation) {
  SamplingAdvice advice{generation.real_number_if_present("temperature", 0, kMaxTemperature),
                        generation.has("top_k") ? generation.whole_number("top_k", 0, kMaxVocabSize) : 0,
                        generation.real_number_if_present("top_p", 0, 1),
                        generation.real_number_if_present("min_p", 0, 1).value_or(0)};
  if (!generation.flag_or("do_sample", true)) advice.temperature = 0;
  return advice;
}

std::string read_config_text(const std::filesystem::path& path) {
  return read_text_file(open_model_file(path).path(), kMaxModelConfigBytes);
}

}  // namespace

ModelConfig parse_config(std::string_view json_text, const std::string& source) {
  const Json json = parse_config_object(json_text, source);
  ConfigSection top(json, source);
  const bool is_k31 = json.contains("model_type") && json["model_type"] == "kimi_k31";
  if (!is_k31) top.expect_if_present("model_type", "kimi_k3");
  top.expect_if_present("tie_word_embeddings", false);
  if (top.has("quantization_config")) check_quantization(top.section("quantization_config"));
  ConfigSection text = top.section("text_config");
  check_forward_pass(text);
  ConfigSection linear = text.section("linear_attn_config");

  ModelConfig config;
  config.hidden_width = text.whole_number("hidden_size", 1, kMaxWidth);
  config.vocab_size = text.whole_number("vocab_size", 1, kMaxVocabSize);
  config.max_positions = text.whole_number("max_position_embeddings", 1, kMaxPositions);
  config.attention = read_attention(linear, text.whole_number("num_hidden_layers", 1, kMaxLayers));
  config.dense_layers = std::min(text.whole_number("first_k_dense_replace", 0, kMaxLayers), config.layers());
  config.dense_inner_width = text.whole_number("intermediate_size", 1, kMaxWidth);
  config.layers_per_block = text.whole_number("attn_res_block_size", 1, kMaxLayers);
  config.norm_epsilon = text.real_number("rms_norm_eps", 1e-30, 1);
  config.gate_cap = text.real_number("activation_situ_beta", 1e-6, 1e6);
  config.up_cap = text.real_number("activation_situ_linear_beta", 1e-6, 1e6);
  config.kda = read_kda(linear);
  config.mla = read_mla(text);
  config.moe = read_moe(text);
  if (is_k31 != text.has("dsa_config")) text.refuse("dsa_config", "it must be there exactly if model_type is kimi_k31");
  if (is_k31) config.indexer = read_indexer(text.section("dsa_config"), config);
  add_stop_tokens(top, config);
  add_stop_tokens(text, config);
  text.refuse_unknown_features();
  linear.refuse_unknown_features();
  return config;
}

ModelConfig read_config(const std::filesystem::path& model_root) {
  check_model_root(model_root);
  const std::filesystem::path config_path = metadata_folder(model_root) / "config.json";
  ModelConfig config = parse_config(read_config_text(config_path), quote_path(config_path));
  if (const std::filesystem::path path = config_path.parent_path() / "generation_config.json"; !is_absent(path)) {
    const Json json = parse_config_object(read_config_text(path), quote_path(path));
    ConfigSection generation(json, quote_path(path));
    add_stop_tokens(generation, config);
    config.sampling = read_sampling_advice(generation);
  }
  return config;
}

std::optional<ModelFamily> family_in(const std::filesystem::path& model_root) try {
  return read_config(model_root).family();
} catch (const Error&) {
  return std::nullopt;
}

std::vector<AttentionKind> released_attention(size_t layers) {
  std::vector<AttentionKind> kinds;
  for (size_t number = 1; number <= layers; ++number) {
    kinds.push_back(number % 4 == 0 || number == layers ? AttentionKind::kMla : AttentionKind::kKda);
  }
  return kinds;
}

ModelConfig released_config(ModelFamily family) {
  return {
      .hidden_width = 7168,
      .vocab_size = 163840,
      .max_positions = 1048576,
      .attention = released_attention(93),
      .dense_layers = 1,
      .dense_inner_width = 33792,
      .layers_per_block = 12,
      .norm_epsilon = 1e-5F,
      .gate_cap = 4,
      .up_cap = 25,
      .kda = {.heads = 96, .head_width = 128, .conv_taps = 4, .gate_lower_bound = -5},
      .mla = {.heads = 96,
              .query_rank = 1536,
              .latent_width = 512,
              .key_width = 128,
              .shared_key_width = 64,
              .value_width = 128},
      .moe = {.experts = 896, .experts_per_token = 16, .shared_experts = 2, .latent_width = 3584, .inner_width = 3072},
      .stop_tokens = {163586},
      .indexer = family == ModelFamily::kK31Pro ? std::optional(IndexerConfig{32, 128, 2048}) : std::nullopt,
  };
}

namespace {

constexpr std::string_view kRestore = "correct it or download the file again";
constexpr std::string_view kOtherModel = "use a Kimi K3 checkpoint as Moonshot released it";

// Transformers adds keys with every release, so a list of the harmless ones would go stale. These words, at the start
// of any part of a name, mark the others.
constexpr std::array kFeatureWords = {
    "act_", "activation", "alibi",   "attention",  "attn",    "bias",   "cap_",         "clamp",    "clip",  "conv_",
    "dsa",  "expert",     "gate",    "index",      "kda",     "kv",     "layer",        "limit",    "logit", "lora",
    "mla",  "mlp",        "moe",     "multiplier", "norm",    "qk",     "quantization", "residual", "rope",  "rotary",
    "rout", "scal",       "scoring", "sliding",    "softcap", "sparse", "swiglu",       "topk",     "window"};

bool names_a_feature(const std::string& key) {
  if (key.starts_with('_') || key.starts_with("output_") || key.ends_with("_dropout")) return false;
  return std::any_of(kFeatureWords.begin(), kFeatureWords.end(), [padded = "_" + key + "_"](const char* word) {
    return padded.find(std::string("_") + word) != std::string::npos;
  });
}

bool is_switched_off(const Json& value) { return value.empty() || value == false || value == 0; }

// Never descends, since a value may be nested deeper than the stack allows.
std::string describe(const Json& value) {
  if (value.is_array()) return "a list";
  if (value.is_object()) return "an object";
  return value.is_string() ? quote(value.get_ref<const std::string&>()) : value.dump();
}

bool is_whole_number(const Json& value, size_t lowest, size_t highest) {
  return value.is_number_unsigned() && value.get<uint64_t>() >= lowest && value.get<uint64_t>() <= highest;
}

}  // namespace

ConfigSection::ConfigSection(const Json& object, std::string source, std::string prefix)
    : object_(object), source_(std::move(source)), prefix_(std::move(prefix)) {}

const Json* ConfigSection::find(const std::string& key) {
  known_keys_.insert(key);
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

std::vector<std::string> ConfigSection::keys() const {
  std::vector<std::string> names;
  for (const auto& item : object_.items()) names.push_back(item.key());
  return names;
}

ConfigSection ConfigSection::section(const std::string& key) {
  const Json* value = find(key);
  if (value == nullptr) refuse(key, "Kimi K3 has it");
  if (!value->is_object()) reject(key, "it must be an object");
  return {*value, source_, prefix_ + key + "."};
}

size_t ConfigSection::whole_number(const std::string& key, size_t lowest, size_t highest) {
  const Json* value = find(key);
  if (value == nullptr || !is_whole_number(*value, lowest, highest)) {
    reject(key, fmt::format("it must be a whole number from {} to {}", lowest, highest));
  }
  return value->get<size_t>();
}

std::vector<size_t> ConfigSection::whole_numbers(const std::string& key, size_t lowest, size_t highest) {
  const Json* list = find(key);
  if (list == nullptr) return {};
  if (!list->is_array()) return {whole_number(key, lowest, highest)};
  std::vector<size_t> numbers;
  for (const Json& value : *list) {
    if (!is_whole_number(value, lowest, highest)) {
      reject(key, fmt::format("its entry {} is not a whole number from {} to {}", describe(value), lowest, highest));
    }
    numbers.push_back(value.get<size_t>());
  }
  return numbers;
}

float ConfigSection::real_number(const std::string& key, double lowest, double highest) {
  const Json* value = find(key);
  if (value == nullptr || !value->is_number() || value->get<double>() < lowest || value->get<double>() > highest) {
    reject(key, fmt::format("it must be a number from {} to {}", lowest, highest));
  }
  return value->get<float>();
}

std::optional<double> ConfigSection::real_number_if_present(const std::string& key, double lowest, double highest) {
  if (!has(key)) return std::nullopt;
  real_number(key, lowest, highest);
  return find(key)->get<double>();
}

std::vector<double> ConfigSection::real_numbers(const std::string& key, size_t count, double lowest, double highest) {
  const Json* list = find(key);
  const auto fits = [&](const Json& value) { return value.is_number() && value >= lowest && value <= highest; };
  if (list == nullptr || !list->is_array() || list->size() != count || !std::all_of(list->begin(), list->end(), fits))
    reject(key, fmt::format("it must list {} numbers from {} to {}", count, lowest, highest));
  return list->get<std::vector<double>>();
}

bool ConfigSection::flag_or(const std::string& key, bool fallback) {
  const Json* value = find(key);
  if (value != nullptr && !value->is_boolean()) reject(key, "it must be true or false");
  return value == nullptr ? fallback : value->get<bool>();
}

void ConfigSection::expect(const std::string& key, const Json& supported) {
  const Json* value = find(key);
  if (value == nullptr ? supported.is_null() : *value == supported) return;
  refuse(key, fmt::format("Millrace supports only {}", describe(supported)));
}

void ConfigSection::expect_list(const std::string& key, size_t count, const Json& each) {
  const Json* list = find(key);
  if (list == nullptr || *list != Json(count, each))
    refuse(key, fmt::format("Millrace supports only a list of {} times {}", count, describe(each)));
}

void ConfigSection::expect_if_present(const std::string& key, const Json& supported) {
  if (has(key)) expect(key, supported);
}

void ConfigSection::ignore(std::initializer_list<const char*> keys) { known_keys_.insert(keys.begin(), keys.end()); }

void ConfigSection::refuse_unknown_keys() const {
  for (const auto& item : object_.items()) {
    if (!known_keys_.contains(item.key())) refuse(item.key(), "Millrace does not implement that key");
  }
}

void ConfigSection::refuse_unknown_features() const {
  for (const auto& item : object_.items()) {
    if (known_keys_.contains(item.key()) || is_switched_off(item.value()) || !names_a_feature(item.key())) continue;
    refuse(item.key(), "Millrace does not implement that key");
  }
}

void ConfigSection::refuse(const std::string& key, std::string_view objection) const {
  fail_at(key, objection, kOtherModel);
}

void ConfigSection::reject(const std::string& key, std::string_view objection) const {
  fail_at(key, objection, kRestore);
}

void ConfigSection::fail_at(const std::string& key, std::string_view objection, std::string_view remedy) const {
  const auto found = object_.find(key);
  fail("{}: {} is {}, but {}; {}", source_, quote(prefix_ + key), found == object_.end() ? "missing" : describe(*found),
       objection, remedy);
}

Json parse_config_object(std::string_view text, std::string_view source) {
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    fail("{} is not valid JSON at line {}; {}", source, 1 + std::count(before.begin(), before.end(), '\n'), kRestore);
  } catch (const Json::out_of_range&) {
    fail("{} holds a number that is too large; {}", source, kRestore);
  }
  if (!value.is_object()) fail("{} does not hold a JSON object; {}", source, kRestore);
  return value;
}

}  // namespace millrace
