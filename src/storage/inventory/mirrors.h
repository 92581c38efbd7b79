// Folders with plain copies of shards, or with Deltafin's expert files, that are read beside the model's own homes.
#pragma once

#include "storage/inventory/inventory.h"

namespace millrace {

struct Mirror {
  std::filesystem::path folder;
  std::vector<std::shared_ptr<const File>> copies;  // For each shard; null where it has none that can be used.
};

// Fails if it has no copy of any shard. A copy that would give bytes without a checksum, which the model itself
// lacks, is first compared with the published digest. The inventory then gets those checksums.
Mirror open_mirror(Inventory& inventory, const std::filesystem::path& folder, const Notice& notice,
                   const ByteProgress& progress);

}  // namespace millrace
