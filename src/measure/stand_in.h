// A model of the released size whose random weights repeat, so that it fits in memory.
#pragma once

#include <limits>
#include <memory>
#include <vector>

#include "base/cancellation.h"
#include "base/host_memory.h"
#include "storage/drives/drive.h"
#include "storage/reading/stored_model.h"

namespace millrace {

inline constexpr uint64_t kDefaultPoolBytes = 32'000'000'000;

struct StandInOptions {
  ModelConfig config = released_config();
  MatrixForm form = MatrixForm::kPacked;  // Or as shipped.
  // Rounded up to whole experts, and no more than the model has.
  uint64_t pool_bytes = kDefaultPoolBytes;
  bool packs_scales = false;
  uint64_t seed = 0;
  uint64_t room_bytes = std::numeric_limits<uint64_t>::max();  // The most memory to take.
};

// A random model of any size that needs no files. Each of its weights has a range and checksums of its own, so an
// engine reads, caches and loads them as it would a checkpoint's. Behind those, trunk tensors of one shape share their
// bytes, and the experts are folded onto a pool. These bytes play the drives, so they count in no memory plan.
struct StandIn {
  StoredModel model;
  size_t pool_experts = 0;
  std::shared_ptr<const HostMemory> content;
  bool has_packed_scales = false;

  uint64_t pool_bytes() const { return pool_experts * expert_layout(model.config.moe).size_bytes; }
  // For the model's map, or for an emulate_striping() of it.
  std::vector<std::unique_ptr<Drive>> make_drives(const WeightMap& map) const;
};

// Uses every core. Throws an Error if there is no room.
StandIn make_stand_in(const StandInOptions& options, const Cancellation& cancellation = Cancellation::never(),
                      const ByteProgress& progress = {});

}  // namespace millrace
