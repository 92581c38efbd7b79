#include "compute/cuda/cuda_link.h"

#include "base/stopwatch.h"
#include "compute/cuda/kernels.h"

namespace millrace::cuda {
namespace {

constexpr size_t kTrialBytes = 2 * kGiB;
constexpr size_t kTrialRuns = 16;

cudaEvent_t event_of(const Fence& fence) { return static_cast<cudaEvent_t>(const_cast<void*>(fence.get())); }

void hold(cudaStream_t stream, const Fence& until) {
  if (until) check(cudaStreamWaitEvent(stream, event_of(until), 0), "order its work");
}

}  // namespace

CudaLink::~CudaLink() {
  for (cudaEvent_t event : idle_events_) cudaEventDestroy(event);
}

uint64_t CudaLink::free_memory_bytes() const {
  queue_.select();
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "report its memory");
  return free_bytes;
}

void CudaLink::pin(const HostMemory& memory) {
  queue_.select();
  pinned_.try_to_pin(memory);
}

StagingRing& CudaLink::staging_ring() { return staging_ring_ ? *staging_ring_ : staging_ring_.emplace(); }

Fence CudaLink::mark(cudaStream_t stream) {
  queue_.select();
  cudaEvent_t event = nullptr;
  if (idle_events_.empty()) {
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "order its work");
  } else {
    event = idle_events_.back();
    idle_events_.pop_back();
  }
  // A stream that waits for an event keeps what it meant then, so the event may be used again at once.
  Fence fence(event, [this](cudaEvent_t idle) { idle_events_.push_back(idle); });
  check(cudaEventRecord(event, stream), "order its work");
  return fence;
}

void CudaLink::copy_pinned(const void* from, void* to, size_t size_bytes, cudaStream_t stream) const {
  for (auto left = static_cast<size_t>(slowdown_ * static_cast<double>(size_bytes)); left > 0;) {
    const size_t piece_bytes = std::min(left, size_bytes);
    check(cudaMemcpyAsync(to, from, piece_bytes, cudaMemcpyDefault, stream), "copy");
    left -= piece_bytes;
  }
}

Fence CudaLink::start_upload(std::span<const std::byte> host, void* destination, const Fence& after) {
  queue_.select();
  hold(uploads_.get(), after);
  if (pinned_.holds(host)) {
    copy_pinned(host.data(), destination, host.size(), uploads_.get());
  } else {
    staging_ring().upload(host, static_cast<std::byte*>(destination), uploads_.get());
  }
  return mark(uploads_.get());
}

Fence CudaLink::start_download(const void* source, std::span<std::byte> host, const Fence& after) {
  queue_.select();
  hold(downloads_.get(), after);
  if (pinned_.holds(host)) {
    copy_pinned(source, host.data(), host.size(), downloads_.get());
  } else {
    staging_ring().download(static_cast<const std::byte*>(source), host, downloads_.get());
  }
  return mark(downloads_.get());
}

void CudaLink::hold_operations(const Fence& until) {
  if (has_passed(until)) return;
  hold(queue_.stream(), until);
  queue_.forbid_overlap();
}

bool CudaLink::has_passed(const Fence& fence) {
  const cudaError_t status = fence ? cudaEventQuery(event_of(fence)) : cudaSuccess;
  if (status == cudaErrorNotReady) return false;
  check(status, "compute or copy");
  return true;
}

void CudaLink::wait_for(const Fence& fence) {
  if (fence) check(cudaEventSynchronize(event_of(fence)), "compute or copy");
}

double CudaLink::time_seconds(const std::function<void()>& work) {
  work();
  queue_.finish();
  const Stopwatch time;
  for (size_t run = 0; run < kTrialRuns; ++run) work();
  queue_.finish();
  return time.seconds() / kTrialRuns;
}

double CudaLink::measure_memory_bytes_per_second() {
  const DeviceMemory memory(round_down(std::min<uint64_t>(kTrialBytes, free_memory_bytes() / 4 * 3), kMiB));
  check(cudaMemsetAsync(memory.address(), 0x5a, memory.size_bytes(), queue_.stream()), "clear its memory");
  return static_cast<double>(memory.size_bytes()) / time_seconds([&] { read_memory(queue_, memory); });
}

double CudaLink::measure_operations_per_second() {
  double operations = 0;
  const double seconds = time_seconds([&] { operations = spin_arithmetic(queue_); });
  return operations / seconds;
}

}  // namespace millrace::cuda
