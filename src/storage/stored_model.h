#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "base/progress.h"
#include "storage/weight_map.h"

namespace millrace {

// A checkpoint, wherever its bytes lie.
struct StoredModel {
  ModelConfig config;
  Catalogue catalogue;
  std::shared_ptr<const WeightMap> map;
};

// Opens the placement of `model_root` if it has one, and else its shards. Each of `mirrors` is a folder with plain
// copies of shards. The map lists only the drives and homes that were found, and fails to open if that leaves a weight
// without one. While it lives, `place` frees nothing that it refers to.
StoredModel open_stored_model(const std::filesystem::path& model_root,
                              std::span<const std::filesystem::path> mirrors = {}, const Notice& notice = {});

}  // namespace millrace
