#include "engine/prefixes/identity.h"

#include <openssl/sha.h>

#include <algorithm>
#include <set>
#include <utility>

namespace millrace {
namespace {

constexpr std::string_view kSourceDigest =
#include "arithmetic_digest.inc"
    ;

std::string describe_file(const std::filesystem::path& path) {
  std::error_code error;
  const auto written = static_cast<int64_t>(std::filesystem::last_write_time(path, error).time_since_epoch().count());
  if (error) return path.string();
  return fmt::format("{} {} {};", path.filename().string(), std::filesystem::file_size(path, error), written);
}

// The settings that change the results without changing any weight's shape.
std::string describe_config(const ModelConfig& config) {
  return fmt::format("{} {} {} {} {} {} {} {} {} {};", config.layers_per_block, config.norm_epsilon, config.gate_cap,
                     config.up_cap, config.kda.gate_lower_bound, config.mla.heads, config.mla.key_width,
                     config.moe.experts_per_token, config.moe.scaling_factor, config.layers()) +
         (config.indexer ? fmt::format("{};", config.indexer->chosen_positions) : "");
}

}  // namespace

BlobKey extend_key(const BlobKey& key, std::span<const std::byte> bytes) {
  std::vector<uint8_t> input(key.size() + bytes.size());
  std::copy(key.begin(), key.end(), input.begin());
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<std::byte*>(input.data()) + key.size());
  BlobKey extended{};
  SHA256(input.data(), input.size(), extended.data());
  return extended;
}

std::string identify_model(const ModelConfig& config, MatrixForm trunk_matrices) {
  return fmt::format("{} layers, width {}, {} experts, {} tokens{}{}", config.layers(), config.hidden_width,
                     config.moe.experts, config.vocab_size, config.indexer ? ", K3.1" : "",
                     trunk_matrices == MatrixForm::kInt8 ? ", int8" : "");
}

BlobKey identify_weights(const StoredModel& model) {
  std::vector<uint64_t> checksums;
  std::set<std::filesystem::path> files;
  const auto add = [&](const ShardRange& weight) {
    const File* last_file = nullptr;
    for (const Extent& extent : model.map->extents_of(weight)) {
      const File* file = extent.homes.front().file.get();
      if (extent.checksum) checksums.push_back(*extent.checksum);
      if (!extent.checksum && file != nullptr && file != std::exchange(last_file, file)) files.insert(file->path());
    }
  };
  for (const auto& [name, tensor] : model.catalogue.trunk) add(tensor.range);
  // A streamed installation's experts come and go, and belong to the revision of its trunk.
  for (size_t layer = 0; layer < model.catalogue.experts.size() && !model.downloads; ++layer)
    std::for_each(model.catalogue.experts[layer].begin(), model.catalogue.experts[layer].end(), add);

  std::string text = describe_config(model.config);
  for (const std::filesystem::path& path : files) text += describe_file(path);
  return extend_key(extend_key({}, bytes_of(text)), std::as_bytes(std::span(checksums)));
}

std::string_view digest_of_sources() { return kSourceDigest; }

BlobKey identify_arithmetic(const StoredModel& model, const std::optional<std::filesystem::path>& drafter_folder) {
  std::string text(kSourceDigest);
  if (drafter_folder)
    text += describe_file(*drafter_folder / "config.json") + describe_file(*drafter_folder / "model.safetensors");
  return extend_key(identify_weights(model), bytes_of(text));
}

}  // namespace millrace
