#include "storage/expert_stream.h"

#include <fmt/core.h>

#include "base/stopwatch.h"

namespace millrace {

ExpertStream::ExpertStream(ReadScheduler& scheduler, const Catalogue& catalogue, uint64_t expert_bytes,
                           size_t buffer_count)
    : scheduler_(scheduler),
      catalogue_(catalogue),
      buffers_(ReadScheduler::buffer_bytes_for(expert_bytes)),
      buffer_count_(buffer_count) {
  buffers_.stock(buffer_count);
}

void ExpertStream::request(size_t layer, std::span<const uint32_t> experts) {
  layer_ = layer;
  unstarted_.assign(experts.begin(), experts.end());
  started_.clear();
  fetches_.clear();
  start_reads();
}

void ExpertStream::start_reads() {
  for (; !unstarted_.empty() && started_.size() < buffer_count_; unstarted_.pop_front()) {
    const uint32_t expert = unstarted_.front();
    fetches_.push_back(scheduler_.start(catalogue_.experts.at(layer_).at(expert),
                                        fmt::format("expert {} of layer {}", expert, layer_), buffers_));
    started_.push_back(expert);
  }
}

std::vector<LandedExpert> ExpertStream::take_landed() {
  start_reads();
  if (fetches_.empty()) return {};
  const Stopwatch wait;
  scheduler_.wait_for_any(fetches_);
  counters_.wait_seconds += wait.seconds();

  // Taking every buffer at once would leave the drives idle until all were computed.
  const size_t most = divide_up(buffer_count_, 4);
  std::vector<LandedExpert> landed;
  size_t kept = 0;
  for (size_t index = 0; index < fetches_.size(); ++index) {
    if (landed.size() < most && scheduler_.has_ended(*fetches_[index])) {
      landed.push_back({started_[index], scheduler_.finish(fetches_[index])});
      counters_.bytes_read += landed.back().data.bytes.size();
    } else {
      started_[kept] = started_[index];
      fetches_[kept++] = fetches_[index];
    }
  }
  started_.resize(kept);
  fetches_.resize(kept);
  return landed;
}

}  // namespace millrace
