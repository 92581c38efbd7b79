#include "timed_gpu.h"

#include <algorithm>
#include <thread>

#include "base/stopwatch.h"

namespace millrace {
namespace {

constexpr size_t kLaunchesPerBatch = 4;

class UntouchedBuffer final : public Buffer {
 public:
  explicit UntouchedBuffer(size_t size_bytes) : memory_(size_bytes) {}
  std::byte* address() const override { return memory_.data(); }
  size_t size_bytes() const override { return memory_.size_bytes(); }

 private:
  HostMemory memory_;
};

double seconds_of(const Fence& fence) { return fence ? *static_cast<const double*>(fence.get()) : 0; }

}  // namespace

std::unique_ptr<Buffer> TimedGpu::allocate(size_t size_bytes) { return std::make_unique<UntouchedBuffer>(size_bytes); }

// Returns when it ended.
double TimedGpu::make_call() const {
  if (times.call_seconds == 0) return 0;
  const double end_seconds = now_seconds() + times.call_seconds;
  while (now_seconds() < end_seconds) {
  }
  return end_seconds;
}

void TimedGpu::launch(double more_seconds) {
  operations_end_seconds_ = std::max(operations_end_seconds_, make_call()) + times.operation_seconds + more_seconds;
}

std::vector<Route> TimedGpu::route(const RouterWeights& weights, Rows logits) {
  launch();
  finish();
  return std::vector<Route>(logits.count * weights.experts_per_row);
}

void TimedGpu::run_experts(std::span<const ExpertWork> experts, Rows /*input*/, GluCaps /*caps*/) {
  double seconds = 0;
  for (const ExpertWork& expert : experts)
    seconds += times.expert_seconds + static_cast<double>(expert.output.count) * times.expert_seconds_per_row;
  for (size_t index = 0; index < kLaunchesPerBatch; ++index) launch(seconds / kLaunchesPerBatch);
}

Fence TimedGpu::start_copy(double& queue_end_seconds, size_t size_bytes, const Fence& after) const {
  // A copy takes as long to set up as its call does.
  queue_end_seconds = std::max({queue_end_seconds, make_call(), seconds_of(after)}) + times.call_seconds +
                      static_cast<double>(size_bytes) * times.copy_seconds_per_byte;
  return std::make_shared<double>(queue_end_seconds);
}

void TimedGpu::hold_operations(const Fence& until) {
  operations_end_seconds_ = std::max(operations_end_seconds_, seconds_of(until));
}

bool TimedGpu::has_passed(const Fence& fence) { return now_seconds() >= seconds_of(fence); }

void TimedGpu::wait_for(const Fence& fence) {
  while (!has_passed(fence)) std::this_thread::yield();
}

}  // namespace millrace
