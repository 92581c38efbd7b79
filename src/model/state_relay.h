#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>

#include "compute/backend.h"

namespace millrace {

// Brings KDA states that lie in the host's memory across a Link and back, one layer of one sequence at a time. The next
// ones go up and the last ones come down while one is advanced.
class StateRelay {
 public:
  // It takes this many layers' states of the backend's memory, from their first use until free_slots().
  static constexpr size_t kSlots = 4;

  explicit StateRelay(Backend& backend) : backend_(backend) {}

  // However `work` ends, no copy is under way afterwards.
  void run(const std::function<void()>& work);
  // Within run(), once for each state, which is pinned. `queue_operations` gets its copy in the backend's memory.
  void advance(std::span<std::byte> state, const std::function<void(float* copy)>& queue_operations);
  void free_slots() { slots_ = {}; }

 private:
  struct Slot {
    std::unique_ptr<Buffer> memory;
    Fence emptied;
  };

  void wait_for_copies();

  Backend& backend_;
  std::array<Slot, kSlots> slots_;
  size_t next_slot_ = 0;
  Fence last_upload_;
  Fence last_download_;
};

}  // namespace millrace
