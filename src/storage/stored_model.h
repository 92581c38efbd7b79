#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "base/cancellation.h"
#include "base/progress.h"
#include "storage/weight_map.h"

namespace millrace {

// In the notice that a streamed installation gives when it is opened.
inline constexpr std::string_view kMissingExpertsWords = "experts are not on disk";

// Where packs of the trunk are sought. It need not exist.
struct PackFolder {
  std::filesystem::path path;
  std::optional<uint32_t> drive;  // Of the map. The model's own folder may have none.
  double bytes_per_second = 0;    // Only on a placed drive.
};

class DownloadingMap;

// A checkpoint, wherever its bytes lie.
struct StoredModel {
  ModelConfig config;
  Catalogue catalogue;
  std::shared_ptr<const WeightMap> map;
  std::vector<PackFolder> pack_folders;             // The first is in the model's own folder.
  std::shared_ptr<const DownloadingMap> downloads;  // Null unless the installation is partial.
};

// For the experts that an installation lacks.
struct DownloadOptions {
  std::optional<uint64_t> disk_cache_bytes;  // By default as set-up recorded, or else what the disk has room for.
};

// Opens the placement of `model_root` if it has one, and else its shards. Each of `mirrors` is a folder with plain
// copies of shards or with Deltafin's expert files. The map lists only the drives and homes that were found, and fails
// to open if that leaves a weight without one, unless it is an expert that can be fetched. While it lives, `place`
// frees nothing that it refers to.
//
// Sound packs of the form `spine` stand in for their matrices (see packed_model.h). Checking them can take a read of
// the trunk, which has `cancellation` and `progress`.
StoredModel open_stored_model(const std::filesystem::path& model_root,
                              std::span<const std::filesystem::path> mirrors = {}, const Notice& notice = {},
                              MatrixForm spine = MatrixForm::kPacked,
                              const Cancellation& cancellation = Cancellation::never(),
                              const ByteProgress& progress = {}, const DownloadOptions& downloads = {});

}  // namespace millrace
