// Shards that lie beside a placement, and have changed since it was made.
#pragma once

#include "storage/inventory/inventory.h"

namespace millrace {

// Compares each shard that was touched with the placed weights. True if the folder now holds a whole other checkpoint.
// Fails where it cannot tell which weights are meant. It fills in `vouched_stamps` and `damaged_shards`.
bool shards_supersede_placement(Inventory& inventory, const ByteProgress& progress);

}  // namespace millrace
