#include "model/state_relay.h"

#include <utility>

#include "base/error.h"

namespace millrace {

void StateRelay::run(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    try {
      wait_for_copies();
    } catch (const Error&) {
      // A GPU that is lost copies nothing more, and the first failure is the one to report.
    }
    throw;
  }
  wait_for_copies();
}

void StateRelay::advance(std::span<std::byte> state, const std::function<void(float* copy)>& queue_operations) {
  Link& link = *backend_.link();
  Slot& slot = slots_[next_slot_++ % kSlots];
  if (!slot.memory) {
    slot.memory = backend_.allocate(state.size());
    slot.emptied = link.mark_operations();  // Zeroing the memory may be an operation.
  }
  require(slot.memory->size_bytes() == state.size(), "all layers have states of one size");
  last_upload_ = link.start_upload(state, slot.memory->address(), slot.emptied);
  link.hold_operations(last_upload_);
  queue_operations(reinterpret_cast<float*>(slot.memory->address()));
  slot.emptied = last_download_ = link.start_download(slot.memory->address(), state, link.mark_operations());
}

void StateRelay::wait_for_copies() {
  if (!last_upload_) return;
  Link& link = *backend_.link();
  link.wait_for(std::exchange(last_upload_, {}));
  link.wait_for(std::exchange(last_download_, {}));
  link.wait_for(link.mark_operations());  // After a failure, no download follows the last of them.
}

}  // namespace millrace
