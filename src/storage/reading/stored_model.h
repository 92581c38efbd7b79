// Opening a model: from its inventory to a map that says where each extent can be read.
#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "base/cancellation.h"
#include "base/progress.h"
#include "storage/formats/weight_map.h"

namespace millrace {

// Where packs of the trunk are sought. It need not exist.
struct PackFolder {
  std::filesystem::path path;
  std::optional<uint32_t> drive;  // Of the map. The model's own folder may have none.
  double bytes_per_second = 0;    // Only on a placed drive.
};

class DownloadingMap;
struct Inventory;

// A checkpoint, wherever its bytes lie.
struct StoredModel {
  ModelConfig config;
  Catalogue catalogue;
  std::shared_ptr<const WeightMap> map;
  std::vector<PackFolder> pack_folders;             // The first is in the model's own folder.
  std::shared_ptr<const DownloadingMap> downloads;  // Null unless the installation is partial.
  std::shared_ptr<const Inventory> inventory;       // Null for a model that is not on disk.
};

// For the experts that an installation lacks.
struct DownloadOptions {
  std::optional<uint64_t> disk_cache_bytes;  // By default as set-up recorded, or else what the disk has room for.
};

// It decides how much is read, before the model is opened, of shards that have no checksums or were touched.
enum class OpenFor : uint8_t {
  kRun,
  kLook,    // No weight is read.
  kDerive,  // Something is made from the weights, so published digests are compared first.
  kAudit,   // As kRun, but what earlier reads have shown counts as recorded, and digests are left to the caller.
};

struct OpenOptions {
  std::span<const std::filesystem::path> mirrors;  // Folders with plain copies of shards or Deltafin's expert files.
  Notice notice;
  MatrixForm trunk_matrices = MatrixForm::kPacked;  // Sound packs of this form stand in for their matrices.
  OpenFor purpose = OpenFor::kRun;
  const Cancellation* cancellation = &Cancellation::never();
  ByteProgress progress;  // Checking packs or shards can take a read of them.
  DownloadOptions downloads;
  bool is_in_group = false;  // Then other hosts may have the experts that it lacks.
};

// Opens the placement of `model_root` if it has one, and else its shards. The map lists only the drives and homes that
// were found, and fails to open if that leaves a weight without one, unless it is an expert that can be fetched. While
// it lives, `place` frees nothing that it refers to.
StoredModel open_stored_model(const std::filesystem::path& model_root, const OpenOptions& options = {});

// Reads what failed when the model was last open, and throws a ReadError if it fails again. A range that is no longer
// part of a weight passes.
void check_is_readable(const StoredModel& model, const ShardRange& range, const Cancellation& cancellation);

}  // namespace millrace
