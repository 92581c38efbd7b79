#pragma once

#include <deque>

#include "compute/gpu.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {

// Keeps read buffers from the drives until the copies or operations that read them have passed.
class HeldReads {
 public:
  // Without a GPU, operations have passed when they return.
  explicit HeldReads(Gpu* gpu) : gpu_(gpu) {}
  HeldReads(const HeldReads&) = delete;
  HeldReads& operator=(const HeldReads&) = delete;
  ~HeldReads() { abandon(); }

  Fence start_upload(Link& link, const Landed& source, std::byte* destination, const Fence& after);
  // Without a Link: where the operations that are queued before end_loans() find these bytes.
  const std::byte* lend(const Landed& source, bool is_counted = true);
  void end_loans();

  // Lets go of those that have passed, and waits for as many more as leaves `most` of the counted ones. Returns how
  // many of those are left.
  size_t retire(size_t most = SIZE_MAX);
  // Waits for all.
  void abandon() noexcept;

 private:
  struct Held {
    Landed source;
    bool is_counted = true;
    Fence last_use;
  };

  Gpu* gpu_;
  std::deque<Held> held_;
  size_t open_loans_ = 0;  // The last of `held_`.
  size_t counted_ = 0;
};

}  // namespace millrace
