#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/host_memory.h"

namespace millrace::cuda {

// The host's memory that the driver has pinned. It may refuse: WSL2 often allows about 1 GB in all.
class PinnedRanges {
 public:
  PinnedRanges();

  // Pins it for as long as it lives, if the driver allows. A refusal also unpins the latest few, after the GPU's work
  // has ended: a driver at its limit can fail allocations of any kind.
  void try_to_pin(const HostMemory& memory);
  bool holds(std::span<const std::byte> bytes) const;

 private:
  struct Ranges;
  void make_headroom();

  std::shared_ptr<Ranges> ranges_;  // Shared with the pins, which may outlive this, and end on any thread.
};

}  // namespace millrace::cuda
