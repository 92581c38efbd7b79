// A checkpoint's config.json, read and checked.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "base/units.h"

namespace millrace {

inline constexpr uint64_t kMaxModelConfigBytes = 4 * kMiB;
// Limits on a config. Within them, even the size in bytes of a whole checkpoint fits in 63 bits.
inline constexpr size_t kMaxLayers = 512;
inline constexpr size_t kMaxExperts = 16384;
inline constexpr size_t kMaxWidth = size_t{1} << 18;  // Of any vector inside a layer, all its heads together.
inline constexpr size_t kMaxHeads = 1024;
inline constexpr size_t kMaxHeadWidth = 1024;
inline constexpr size_t kMaxConvTaps = 16;
inline constexpr size_t kMaxVocabSize = size_t{1} << 22;
inline constexpr size_t kMaxPositions = size_t{1} << 30;

// The columns of an MXFP4 matrix that share one scale.
inline constexpr size_t kColumnsPerScale = 32;

enum class AttentionKind : uint8_t { kKda, kMla };

struct KdaConfig {
  size_t heads = 0;
  size_t head_width = 0;
  size_t conv_taps = 0;
  float gate_lower_bound = 0;

  size_t width() const { return heads * head_width; }
  bool operator==(const KdaConfig&) const = default;
};

struct MlaConfig {
  size_t heads = 0;
  size_t query_rank = 0;
  size_t latent_width = 0;      // kv_lora_rank
  size_t key_width = 0;         // qk_nope_head_dim
  size_t shared_key_width = 0;  // qk_rope_head_dim; K3 rotates nothing
  size_t value_width = 0;

  bool operator==(const MlaConfig&) const = default;
};

// What chooses the positions that K3.1's MLA layers attend to.
struct IndexerConfig {
  size_t heads = 0;
  size_t head_width = 0;
  size_t chosen_positions = 0;  // index_topk

  bool operator==(const IndexerConfig&) const = default;
};

struct MoeConfig {
  size_t experts = 0;
  size_t experts_per_token = 0;
  size_t shared_experts = 0;
  size_t latent_width = 0;  // routed_expert_hidden_size
  size_t inner_width = 0;   // moe_intermediate_size
  float scaling_factor = 1;

  bool operator==(const MoeConfig&) const = default;
};

inline constexpr double kMaxTemperature = 100;

// What generation_config.json says about sampling.
struct SamplingAdvice {
  std::optional<double> temperature;  // 0 for `do_sample: false`.
  size_t top_k = 0;
  std::optional<double> top_p;
  double min_p = 0;

  bool operator==(const SamplingAdvice&) const = default;
};

enum class ModelFamily : uint8_t { kK3, kK31Pro };

// The sizes of a K3 or K3.1 checkpoint. Layers count from 0.
struct ModelConfig {
  size_t hidden_width = 0;
  size_t vocab_size = 0;
  size_t max_positions = 0;
  std::vector<AttentionKind> attention;  // One for each layer.
  size_t dense_layers = 0;               // The first layers, which have no experts. At most layers().
  size_t dense_inner_width = 0;
  size_t layers_per_block = 0;  // attn_res_block_size
  float norm_epsilon = 0;
  float gate_cap = 0;  // activation_situ_beta
  float up_cap = 0;    // activation_situ_linear_beta
  KdaConfig kda;
  MlaConfig mla;
  MoeConfig moe;
  std::vector<TokenId> stop_tokens;  // Every eos_token_id of config.json and generation_config.json, sorted.
  SamplingAdvice sampling;
  std::optional<IndexerConfig> indexer;

  ModelFamily family() const { return indexer ? ModelFamily::kK31Pro : ModelFamily::kK3; }
  size_t count_layers(AttentionKind kind) const { return static_cast<size_t>(std::ranges::count(attention, kind)); }
  size_t layers() const { return attention.size(); }
  size_t routed_layers() const { return layers() - dense_layers; }
  bool operator==(const ModelConfig&) const = default;
};

// Reads config.json, and generation_config.json if it is there. Whatever Millrace cannot compute exactly is refused
// by the name of its key.
ModelConfig read_config(const std::filesystem::path& model_root);

// Nothing if the folder has no sound config.
std::optional<ModelFamily> family_in(const std::filesystem::path& model_root);

// As read_config(), for the text of a config.json, which messages call `source`.
ModelConfig parse_config(std::string_view json_text, const std::string& source);

ModelConfig released_config(ModelFamily family = ModelFamily::kK3);

// The released pattern: every fourth layer and the last are MLA.
std::vector<AttentionKind> released_attention(size_t layers);

// Typed reading of one JSON object in a config file. Every error names the file and the key's whole path. A null
// counts as absent, as it does in Transformers.
class ConfigSection {
 public:
  // `source` names the file in messages. `object` must outlive the section.
  ConfigSection(const nlohmann::json& object, std::string source, std::string prefix = {});

  bool has(const std::string& key) { return find(key) != nullptr; }
  std::vector<std::string> keys() const;
  ConfigSection section(const std::string& key);
  size_t whole_number(const std::string& key, size_t lowest, size_t highest);
  // A list, a lone number, or nothing.
  std::vector<size_t> whole_numbers(const std::string& key, size_t lowest, size_t highest);
  float real_number(const std::string& key, double lowest, double highest);
  std::optional<double> real_number_if_present(const std::string& key, double lowest, double highest);
  std::vector<double> real_numbers(const std::string& key, size_t count, double lowest, double highest);
  bool flag_or(const std::string& key, bool fallback);

  void expect(const std::string& key, const nlohmann::json& supported);
  void expect_list(const std::string& key, size_t count, const nlohmann::json& each);
  void expect_if_present(const std::string& key, const nlohmann::json& supported);
  void ignore(std::initializer_list<const char*> keys);
  void refuse_unknown_keys() const;
  // Refuses a key that nothing has asked for, if it is switched on and its name speaks of the model's arithmetic.
  void refuse_unknown_features() const;

  // Both throw "FILE: KEY is VALUE, but `objection`": refuse() for another model's value, reject() for a wrong one.
  [[noreturn]] void refuse(const std::string& key, std::string_view objection) const;
  [[noreturn]] void reject(const std::string& key, std::string_view objection) const;

 private:
  const nlohmann::json* find(const std::string& key);
  [[noreturn]] void fail_at(const std::string& key, std::string_view objection, std::string_view remedy) const;

  const nlohmann::json& object_;
  std::string source_;
  std::string prefix_;
  std::set<std::string> known_keys_;
};

// The JSON object in `text`.
nlohmann::json parse_config_object(std::string_view text, std::string_view source);

}  // namespace millrace
