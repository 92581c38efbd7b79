#pragma once

#include <span>
#include <vector>

#include "install/placement/drive_space.h"
#include "install/placement/placement_files.h"
#include "storage/formats/extent_io.h"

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
  // Before a shard goes, it must agree with its checksums on another read than the one that made them.
  bool verifies_source = false;
};

// When it returns, every write is durable and has been read back past the page cache, and the manifest in memory has
// the extents' checksums. The jobs' bytes are its progress.
void run_copy_jobs(std::span<CopyJob> jobs, PlacementFiles& files, std::span<const std::unique_ptr<DriveSpace>> spaces,
                   BulkWorkers& workers);

}  // namespace millrace
