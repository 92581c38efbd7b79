#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/disk_access.h"
#include "base/progress.h"
#include "storage/checkpoint/catalogue.h"
#include "storage/checkpoint/config.h"

namespace millrace {

// How many rows were routed to each expert. Layers count from 0, the dense ones included.
class UsageCounts {
 public:
  UsageCounts(size_t layers, size_t experts) : layers_(layers), experts_(experts), counts_(layers * experts) {}
  explicit UsageCounts(const ModelConfig& config) : UsageCounts(config.layers(), config.moe.experts) {}

  size_t layers() const { return layers_; }
  size_t experts() const { return experts_; }

  uint64_t at(size_t layer, size_t expert) const { return counts_[index_of(layer, expert)]; }
  // A count stops at the largest uint64_t.
  void add(size_t layer, size_t expert, uint64_t count);

  bool operator==(const UsageCounts&) const = default;

 private:
  size_t index_of(size_t layer, size_t expert) const;

  size_t layers_;
  size_t experts_;
  std::vector<uint64_t> counts_;
};

// Zeros if the file is absent. Zeros and a notice if it is unreadable, damaged, of another shape or of a later version.
UsageCounts load_usage_counts(const std::filesystem::path& path, const ModelConfig& config, const Notice& notice);

// Adds to what is stored; runs that do so at once lose nothing. A file that is damaged or of another shape starts over.
// One that is unreadable or of a later version is left as it is, with an Error.
void add_usage_counts(const std::filesystem::path& path, const UsageCounts& this_run, DiskAccess& disk = system_disk());

// In the user's state folder. It depends on the model's sizes and its shards' names and sizes, not on where they lie.
std::filesystem::path default_usage_path(const ModelConfig& config, const Catalogue& catalogue);

}  // namespace millrace
