#pragma once

#include "base/cancellation.h"
#include "base/system.h"
#include "install/placement/place.h"

// The commands that make and delete packs of the trunk. They never change the shipped weights, so after a kill or a
// failure at any moment the model still runs, and the same call goes on from the last whole pack.
namespace millrace {

struct PackRequest {
  std::filesystem::path model_root;
  MatrixForm form = MatrixForm::kPacked;
  StageProgress progress = no_progress;
  Notice notice;
  size_t threads = usable_cores();
};

struct TrunkPacking {
  size_t packs = 0;
  size_t packs_written = 0;  // The others were sound already.
  size_t matrices = 0;
  size_t matrices_left_as_shipped = 0;  // For their shape or their values.
  // Of all the trunk but the embedding table.
  uint64_t shipped_bytes = 0;
  uint64_t stored_bytes = 0;
};

// Reads every pack of the form, and makes those that are missing, stale, damaged or not spread over the model's drives.
TrunkPacking pack_trunk(const PackRequest& request, DiskAccess& disk,
                        const Cancellation& cancellation = Cancellation::never());

// Returns the bytes freed. Fails, and deletes nothing, if the model does not open without its packs.
uint64_t remove_packs(const PackRequest& request, DiskAccess& disk);

}  // namespace millrace
