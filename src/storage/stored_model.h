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

StoredModel open_stored_model(const std::filesystem::path& model_root,
                              std::span<const std::filesystem::path> mirrors = {}, const Notice& notice = {});

}  // namespace millrace
