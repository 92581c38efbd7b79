// Carrying out a placement plan. The work goes in batches, and each batch is copied, synced, read back and recorded in
// the manifest before anything that it replaces is freed. So after a kill at any moment, every extent still has a
// verified copy.
#pragma once

#include <span>
#include <vector>

#include "install/placement/drive_space.h"
#include "install/placement/place.h"
#include "install/placement/placement_files.h"
#include "storage/formats/extents.h"

namespace millrace {

// What must be done for one extent before its homes may change.
struct CopyJob {
  struct Write {
    size_t drive = 0;
    PageNumber page = 0;
    std::optional<size_t> turn;  // Among the writes to a drive whose file must grow in order.
  };

  size_t extent = 0;
  DriveSet homes = 0;         // Afterwards.
  uint32_t packed_bytes = 0;  // Afterwards. If it changes, every home is written anew.
  std::vector<Write> writes;
  // Homes that stay while another copy goes. One that is damaged is written again.
  DriveSet homes_to_verify = 0;
  // Before a shard is removed, it is read a second time and must match the checksums from the first reading.
  bool verifies_source = false;
};

// When it returns, every write is durable and has been read back past the page cache, and the manifest in memory has
// the extents' checksums. The jobs' bytes are its progress.
void run_copy_jobs(std::span<CopyJob> jobs, PlacementFiles& files, std::span<const std::unique_ptr<DriveSpace>> spaces,
                   BulkWorkers& workers);

// Where each extent is to be, and in which form.
struct PlacementPlan {
  std::vector<DriveSet> homes;
  PackedSizes packed;

  // The drives to which this extent must be written.
  DriveSet takers(const Manifest& manifest, size_t extent) const {
    return packed[extent] == manifest.packed[extent] ? homes[extent] & ~manifest.homes_of(extent) : homes[extent];
  }
};

// What a plan leaves free on each file system: room for manifests, and for the file system's own needs.
uint64_t reserve_bytes(const ExtentGrid& grid);

// Brings every extent to its planned drives, a batch at a time: copy, sync, verify, commit, and only then free what
// the batch replaced. Returns false if a running model kept something from being freed.
bool carry_out_plan(PlacementFiles& files, const PlacementPlan& plan, const PlaceRequest& request,
                    const std::string& activity);

}  // namespace millrace
