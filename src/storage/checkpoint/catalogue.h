#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "storage/checkpoint/config.h"
#include "storage/checkpoint/layout.h"

namespace millrace {

class ShardFolder;

struct Shard {
  std::string file_name;  // Under the model root.
  uint64_t size_bytes = 0;
};

struct ShardRange {
  uint32_t shard = 0;   // Index into Catalogue::shards.
  uint64_t offset = 0;  // From the start of the file.
  uint64_t size_bytes = 0;
};

// A matrix in another form than the shipped one is laid out as Matrix::over() expects.
enum class MatrixForm : uint8_t { kShipped, kPacked, kInt8 };

struct TrunkTensor {
  TensorType type = TensorType::kBf16;
  std::vector<size_t> shape;
  ShardRange range;
  MatrixForm form = MatrixForm::kShipped;
};

// Where every weight of the language model lies. Each has the type and shape that the config implies.
struct Catalogue {
  std::vector<Shard> shards;
  std::map<std::string, TrunkTensor> trunk;      // Everything but the routed experts, by full name.
  std::vector<std::vector<ShardRange>> experts;  // [layer][expert], as in ExpertLayout. Empty for a dense layer.
  size_t tensor_count = 0;                       // In all headers, ignored tensors included.
};

// Reads the shards' headers and none of their data. An absent shard matters only if a tensor is then missing.
Catalogue read_catalogue(const std::filesystem::path& model_root, const ModelConfig& config);
Catalogue read_catalogue(const ShardFolder& folder, const ModelConfig& config);

// Whether a catalogue that was made earlier has exactly the weights, types and shapes that `config` implies.
bool catalogue_fits(const Catalogue& catalogue, const ModelConfig& config);

}  // namespace millrace
