#include "compute/executor/held_reads.h"

namespace millrace {

Fence HeldReads::start_upload(Link& link, const Landed& source, std::byte* destination, const Fence& after) {
  link.pin(*source.buffer);
  held_.push_back({source, true, link.start_upload(source.bytes, destination, after)});
  ++counted_;
  return held_.back().last_use;
}

const std::byte* HeldReads::lend(const Landed& source, bool is_counted) {
  if (gpu_ != nullptr) gpu_->pin(*source.buffer);
  held_.push_back({source, is_counted});
  ++open_loans_;
  counted_ += is_counted ? 1 : 0;
  return gpu_ != nullptr ? gpu_->address_of(source.bytes) : source.bytes.data();
}

void HeldReads::end_loans() {
  const Fence used = gpu_ != nullptr && open_loans_ > 0 ? gpu_->mark_operations() : nullptr;
  for (; open_loans_ > 0; --open_loans_) held_[held_.size() - open_loans_].last_use = used;
}

size_t HeldReads::retire(size_t most) {
  for (; held_.size() > open_loans_; held_.pop_front()) {
    const Held& oldest = held_.front();
    if (oldest.last_use && counted_ > most) {
      gpu_->wait_for(oldest.last_use);
    } else if (oldest.last_use && !gpu_->has_passed(oldest.last_use)) {
      break;
    }
    counted_ -= oldest.is_counted ? 1 : 0;
  }
  return counted_;
}

void HeldReads::abandon() noexcept {
  try {
    end_loans();
    if (!held_.empty() && held_.back().last_use) gpu_->wait_for(held_.back().last_use);
  } catch (const std::exception&) {
    // A GPU that has failed reads nothing more, and its failure has been reported or soon will be.
  }
  held_.clear();
  open_loans_ = counted_ = 0;
}

}  // namespace millrace
