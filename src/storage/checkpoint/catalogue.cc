#include "storage/checkpoint/catalogue.h"

#include <algorithm>
#include <bitset>
#include <optional>
#include <utility>

#include "base/error.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/checkpoint/shard_folder.h"

namespace millrace {
namespace {

constexpr std::string_view kSameRelease = "check that config.json and the shards belong together";

bool may_be_either_float(TensorRole role) {
  return role != TensorRole::kMatrix && role != TensorRole::kEmbedding && role != TensorRole::kExpertCodes &&
         role != TensorRole::kExpertScales;
}

bool shape_fits(const std::vector<size_t>& shape, const TensorSpec& spec, const ModelConfig& config) {
  if (spec.role != TensorRole::kDecayRate) return shape == spec.shape;
  return shape.size() == 1 && shape[0] >= config.kda.heads && shape[0] <= kMaxWidth;
}

bool tensor_fits(const TrunkTensor& tensor, const TensorSpec& spec, const ModelConfig& config) {
  const bool type_fits = tensor.type == spec.type || (may_be_either_float(spec.role) && tensor.type != TensorType::kU8);
  return type_fits && shape_fits(tensor.shape, spec, config) &&
         tensor.range.size_bytes == TensorSpec{.type = tensor.type, .shape = tensor.shape}.size_bytes();
}

// Takes the shards one by one, so that only one header is ever in memory.
class CatalogueBuilder {
 public:
  CatalogueBuilder(std::filesystem::path root, const ModelConfig& config)
      : root_(std::move(root)),
        config_(config),
        expert_specs_(expert_tensors(config.moe)),
        expert_parts_seen_(config.layers()) {
    for (size_t layer = 0; layer < config.layers(); ++layer) trunk_groups_.push_back(layer_tensors(config, layer));
    trunk_groups_.push_back(outer_tensors(config));
    for (const auto& group : trunk_groups_) {
      for (const TensorSpec& spec : group) trunk_specs_.emplace(spec.name, &spec);
    }
    for (size_t part = 0; part < kTensorsPerExpert; ++part) {
      expert_offsets_[part + 1] = expert_offsets_[part] + expert_specs_[part].size_bytes();
    }
    catalogue_.experts.resize(config.layers());
  }

  void add_shard(const std::string& file_name, const SafetensorsFile& shard) {
    catalogue_.shards.push_back({file_name, shard.file().size_bytes()});
    catalogue_.tensor_count += shard.tensors().size();
    end_offsets_.push_back(shard.end_offset());
    for (const StoredTensor& tensor : shard.tensors()) add_tensor(tensor);
  }

  Catalogue finish(const std::vector<std::string>& absent_shards) {
    for (size_t group = 0; group < trunk_groups_.size(); ++group) {
      if (const auto name = first_missing_tensor(group)) fail_missing(*name, group, absent_shards);
    }
    // A download that was resumed at the wrong place leaves a sound header over shifted data.
    for (size_t shard = 0; shard < end_offsets_.size(); ++shard) {
      if (const uint64_t extra = catalogue_.shards[shard].size_bytes - end_offsets_[shard]; extra > 0) {
        fail("{} has {} bytes after its last tensor; download or copy it again", quoted_shard(shard), extra);
      }
    }
    return std::move(catalogue_);
  }

 private:
  uint32_t current_shard() const { return static_cast<uint32_t>(catalogue_.shards.size() - 1); }
  std::string quoted_shard(size_t shard) const { return quote_path(root_ / catalogue_.shards[shard].file_name); }

  [[noreturn]] void refuse(const StoredTensor& tensor, std::string_view cause, std::string_view remedy) const {
    fail("{}: tensor {} {}; {}", quoted_shard(current_shard()), quote(tensor.name), cause, remedy);
  }
  [[noreturn]] void refuse_repeated(const StoredTensor& tensor, uint32_t first_shard) const {
    refuse(tensor, fmt::format("is also in {}", quote(catalogue_.shards[first_shard].file_name)),
           "download both files again");
  }

  void add_tensor(const StoredTensor& tensor) {
    if (const auto name = parse_expert_tensor_name(tensor.name)) {
      const bool has_expert =
          name->layer >= config_.dense_layers && name->layer < config_.layers() && name->expert < config_.moe.experts;
      for (size_t part = 0; has_expert && part < kTensorsPerExpert; ++part) {
        if (expert_specs_[part].name == name->suffix) return add_expert_part(tensor, *name, part);
      }
    } else if (const auto spec = trunk_specs_.find(tensor.name); spec != trunk_specs_.end()) {
      return add_trunk_tensor(tensor, *spec->second);
    }
    if (!config_.indexer && tensor.name.find("self_attn.indexer.") != std::string::npos)
      refuse(tensor, "belongs to sparse attention, and config.json has no dsa_config", kSameRelease);
    if (tensor.name.starts_with("language_model.")) {
      refuse(tensor, "has no place in the model that config.json describes", kSameRelease);
    }
  }

  TensorType checked_type(const StoredTensor& tensor, const TensorSpec& spec) const {
    if (tensor.dtype == dtype_name(spec.type)) return spec.type;
    const bool either = may_be_either_float(spec.role);
    for (const TensorType type : {TensorType::kF32, TensorType::kBf16}) {
      if (either && tensor.dtype == dtype_name(type)) return type;
    }
    refuse(tensor,
           fmt::format("has dtype {}, not {}", quote(tensor.dtype), either ? "F32 or BF16" : dtype_name(spec.type)),
           "use the weights as Moonshot released them");
  }

  void check_shape(const StoredTensor& tensor, const TensorSpec& spec) const {
    if (shape_fits(tensor.shape, spec, config_)) return;
    const std::string implied = spec.role == TensorRole::kDecayRate
                                    ? fmt::format("a vector of {} to {} values", config_.kda.heads, kMaxWidth)
                                    : format_shape(spec.shape);
    refuse(tensor, fmt::format("has shape {}, but config.json implies {}", format_shape(tensor.shape), implied),
           kSameRelease);
  }

  void add_trunk_tensor(const StoredTensor& tensor, const TensorSpec& spec) {
    const TensorType type = checked_type(tensor, spec);
    check_shape(tensor, spec);
    const ShardRange range{current_shard(), tensor.offset, tensor.size_bytes};
    const auto [entry, is_new] = catalogue_.trunk.emplace(tensor.name, TrunkTensor{type, tensor.shape, range});
    if (!is_new) refuse_repeated(tensor, entry->second.range.shard);
  }

  void add_expert_part(const StoredTensor& tensor, const ExpertTensorName& name, size_t part) {
    checked_type(tensor, expert_specs_[part]);
    check_shape(tensor, expert_specs_[part]);
    catalogue_.experts[name.layer].resize(config_.moe.experts);
    expert_parts_seen_[name.layer].resize(config_.moe.experts);
    ShardRange& range = catalogue_.experts[name.layer][name.expert];
    auto& seen = expert_parts_seen_[name.layer][name.expert];
    if (seen[part]) refuse_repeated(tensor, range.shard);
    // If this subtraction wraps below zero, the result cannot equal the first part's start, so the fault is still
    // caught.
    const uint64_t start = tensor.offset - expert_offsets_[part];
    if (seen.none()) range = {current_shard(), start, expert_offsets_.back()};
    if (range.shard != current_shard() || range.offset != start) {
      refuse(tensor, "does not lie together with the rest of its expert, in the order w1, w2, w3",
             "use the shards as Moonshot released them");
    }
    seen.set(part);
  }

  std::optional<std::string> first_missing_tensor(size_t group) const {
    for (const TensorSpec& spec : trunk_groups_[group]) {
      if (!catalogue_.trunk.contains(spec.name)) return spec.name;
    }
    if (group < config_.dense_layers || group == config_.layers()) return std::nullopt;
    const auto& seen = expert_parts_seen_[group];
    for (size_t expert = 0; expert < config_.moe.experts; ++expert) {
      for (size_t part = 0; part < kTensorsPerExpert; ++part) {
        if (seen.empty() || !seen[expert][part]) return expert_tensor_name(group, expert, expert_specs_[part].name);
      }
    }
    return std::nullopt;
  }

  // The shard with the rest of a group, which is where the release keeps all of it.
  std::optional<uint32_t> home_of(size_t group) const {
    for (const TensorSpec& spec : trunk_groups_[group]) {
      if (const auto found = catalogue_.trunk.find(spec.name); found != catalogue_.trunk.end()) {
        return found->second.range.shard;
      }
    }
    return std::nullopt;
  }

  [[noreturn]] void fail_missing(const std::string& name, size_t group, const std::vector<std::string>& absent) const {
    const std::optional<uint32_t> home = home_of(group);
    const std::string lack = home ? fmt::format("{} lacks tensor {}", quoted_shard(*home), quote(name))
                                  : fmt::format("no shard in {} has tensor {}", quote_path(root_), quote(name));
    if (absent.empty()) fail("{}; {}", lack, kSameRelease);
    fail("{}, and shard {} is missing{}; finish the download", lack, quote(absent.front()),
         absent.size() > 1 ? fmt::format(" with {} more", absent.size() - 1) : "");
  }

  std::filesystem::path root_;
  const ModelConfig& config_;
  std::vector<std::vector<TensorSpec>> trunk_groups_;  // One for each layer, then the outer tensors.
  std::map<std::string_view, const TensorSpec*> trunk_specs_;
  std::array<TensorSpec, kTensorsPerExpert> expert_specs_;
  std::array<uint64_t, kTensorsPerExpert + 1> expert_offsets_{};

  Catalogue catalogue_;
  std::vector<std::vector<std::bitset<kTensorsPerExpert>>> expert_parts_seen_;  // [layer][expert]
  std::vector<uint64_t> end_offsets_;                                           // [shard]
};

}  // namespace

Catalogue read_catalogue(const std::filesystem::path& model_root, const ModelConfig& config) {
  return read_catalogue(ShardFolder(model_root), config);
}

Catalogue read_catalogue(const ShardFolder& folder, const ModelConfig& config) {
  return read_catalogue(folder.root(), folder.find(), config,
                        [&](const std::string& name) { return folder.open(name); });
}

Catalogue read_catalogue(const std::filesystem::path& root, const ShardFiles& files, const ModelConfig& config,
                         const std::function<File(const std::string& name)>& open) {
  CatalogueBuilder builder(root, config);
  for (const std::string& name : files.present) builder.add_shard(name, SafetensorsFile(open(name)));
  return builder.finish(files.absent);
}

bool catalogue_fits(const Catalogue& catalogue, const ModelConfig& config) {
  if (catalogue.experts.size() != config.layers()) return false;
  const uint64_t expert_bytes = expert_layout(config.moe).size_bytes;
  for (size_t layer = 0; layer < config.layers(); ++layer) {
    if (catalogue.experts[layer].size() != (layer < config.dense_layers ? 0 : config.moe.experts)) return false;
    for (const ShardRange& expert : catalogue.experts[layer]) {
      if (expert.size_bytes != expert_bytes) return false;
    }
  }
  size_t trunk_tensors = 0;
  for (size_t group = 0; group <= config.layers(); ++group) {
    for (const TensorSpec& spec : group < config.layers() ? layer_tensors(config, group) : outer_tensors(config)) {
      const auto found = catalogue.trunk.find(spec.name);
      if (found == catalogue.trunk.end() || !tensor_fits(found->second, spec, config)) return false;
      ++trunk_tensors;
    }
  }
  return trunk_tensors == catalogue.trunk.size();
}

}  // namespace millrace
