// The commands that change how a model is stored. After a kill or a failure at any moment the model still runs, and the
// same call goes on from there.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "base/disk_access.h"
#include "base/progress.h"
#include "storage/formats/extents.h"

namespace millrace {

struct DriveRequest {
  std::filesystem::path path;
  std::optional<double> bytes_per_second;  // If not given: as recorded, or else measured.
};

struct PlanSummary {
  struct Drive {
    std::filesystem::path path;
    double bytes_per_second = 0;  // 0 for one that leaves.
    uint64_t bytes_before = 0;
    uint64_t bytes_after = 0;
  };

  std::vector<Drive> drives;
  uint64_t model_bytes = 0;
  uint64_t bytes_to_write = 0;
  size_t shards_to_remove = 0;
};

// Gives the progress of one stage of the work, such as "placing".
using StageProgress = std::function<ByteProgress(const std::string& activity)>;

inline ByteProgress no_progress(const std::string&) { return {}; }

struct PlaceRequest {
  std::filesystem::path model_root;
  std::vector<DriveRequest> drives;
  std::vector<std::filesystem::path> replaced_drives;  // Paths at which a known drive is gone for good.
  std::optional<double> copies;  // At least 1, or kCopiesThatFit. If not given: as before, or else 1.
  bool move = false;
  bool dry_run = false;

  std::function<double(const std::filesystem::path& folder)> measure_rate;
  std::function<void(const PlanSummary&)> on_plan;  // Before anything changes. May be empty.
  StageProgress progress = no_progress;
  Notice notice;

  std::optional<std::filesystem::path> usage_path;  // By default, where runs keep their counts.
  std::optional<uint64_t> batch_bytes;
  size_t threads = kBulkThreads;
};

// Puts back the model folder's small files from the drives' spares. In a dry run it fails if there are any to put back.
void mend_or_name_lost_files(const PlaceRequest& request, std::span<const std::filesystem::path> drives,
                             DiskAccess& disk);

// Stripes the model over exactly these drives. Returns false if all is placed but a running model keeps old copies
// from being freed; a later call frees them.
bool place_model(const PlaceRequest& request, DiskAccess& disk);

enum class ScaleForm : uint8_t { kPlain, kPacked };

struct ScalePacking {
  // The room that one copy of the experts takes on drives.
  uint64_t plain_expert_bytes = 0;
  uint64_t stored_expert_bytes = 0;
  bool is_freed = true;  // As place_model() returns.
};

// Brings a placement's expert scales into this form, and keeps its drives in proportion. Returns nothing if the model
// is not placed. The request's drives, copies, `move` and `dry_run` are not used.
std::optional<ScalePacking> set_scale_form(const PlaceRequest& request, ScaleForm form, DiskAccess& disk);

// Writes back the shards that were moved, bit for bit, and then deletes the placement. Of the request it uses the
// model's folder, the callbacks and the threads.
void restore_shards(const PlaceRequest& request, DiskAccess& disk);

// Completes the folder's checksum table. Returns the bytes that it did not cover before.
uint64_t index_shards(const std::filesystem::path& model_root, DiskAccess& disk, const ByteProgress& progress = {},
                      const Notice& notice = {});

}  // namespace millrace
