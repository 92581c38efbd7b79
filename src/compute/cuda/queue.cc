#include "compute/cuda/queue.h"

#include <cstring>
#include <utility>

#include "compute/cuda/kernels.h"

namespace millrace::cuda {
namespace {

// When the ring starts over between a launch's two lists, the second cannot reach the first.
constexpr size_t kRingBytes = 4 * kMostListBytes;
constexpr size_t kDefaultSharedBytes = 32 * kKiB;
constexpr size_t kMaxGridHeight = 65535;
constexpr int kOverlappingMajorCapability = 9;

}  // namespace

Queue::Queue(int ordinal, const Cancellation& cancellation)
    : ordinal_(ordinal), cancellation_(cancellation), gpu_(properties_of(ordinal)) {
  select();
  stream_ = make_stream();
  void* ring = nullptr;
  check(cudaHostAlloc(&ring, kRingBytes, cudaHostAllocMapped), "pin the host's memory");
  host_ring_.reset(static_cast<std::byte*>(ring));
  device_ring_ = std::make_unique<DeviceMemory>(kRingBytes);
  overlap_.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  // Code for an older GPU lacks the wait that makes overlap safe, even where a newer one runs it.
  overlap_.val.programmaticStreamSerializationAllowed = compiled_capability() / 10 >= kOverlappingMajorCapability;
}

void Queue::finish() { check(cudaStreamSynchronize(stream()), "compute"); }

cudaLaunchConfig_t Queue::configure(const void* kernel, const Grid& grid) {
  // Forgotten first, so that a launch that throws leaves no product that was never started.
  std::vector<std::pair<Rows, Rows>> products = std::exchange(running_products_, {});
  if (!std::exchange(next_is_product_, false)) products.clear();
  cancellation_.throw_if_requested();
  select();
  check_gpu_limit(grid.shared_bytes, gpu_.sharedMemPerBlockOptin, "bytes of shared memory");
  check_gpu_limit(std::max(grid.y, grid.z), kMaxGridHeight, "rows of blocks in a grid");
  if (grid.shared_bytes > kDefaultSharedBytes && grid.shared_bytes > allowed_shared_bytes_[kernel]) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(grid.shared_bytes)),
        "prepare a kernel");
    allowed_shared_bytes_[kernel] = grid.shared_bytes;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y), static_cast<unsigned>(grid.z)};
  config.blockDim = {static_cast<unsigned>(grid.threads), 1, 1};
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream();
  config.attrs = &overlap_;
  config.numAttrs = may_overlap_ && overlap_.val.programmaticStreamSerializationAllowed != 0 ? 1 : 0;
  may_overlap_ = true;
  running_products_ = std::move(products);
  return config;
}

bool Queue::may_run_beside_last(Rows input, Rows output) {
  if (must_follow(running_products_, input, output)) running_products_.clear();
  running_products_.emplace_back(input, output);
  next_is_product_ = true;
  return running_products_.size() > 1;
}

std::byte* Queue::take_mapped(size_t size_bytes) {
  require(size_bytes <= kMostListBytes, "a list fits the ring");
  if (ring_used_bytes_ + size_bytes > kRingBytes) {
    finish();
    ring_used_bytes_ = 0;
  }
  std::byte* taken = host_ring_.get() + ring_used_bytes_;
  ring_used_bytes_ += round_up(size_bytes, 256);
  return taken;
}

std::byte* Queue::stage(std::span<const std::byte> host, std::byte* destination) {
  std::byte* mapped = take_mapped(host.size());
  std::memcpy(mapped, host.data(), host.size());
  if (destination == nullptr) destination = device_ring_->address() + (mapped - host_ring_.get());
  copy_bytes(*this, mapped, destination, host.size());
  forbid_overlap();
  return destination;
}

float* Queue::scratch(size_t floats) {
  if (!scratch_ || scratch_->size_bytes() < floats * sizeof(float)) {
    select();
    scratch_.reset();  // Never hold both.
    scratch_ = std::make_unique<DeviceMemory>(round_up(floats * sizeof(float), 32 * kMiB));
  }
  return reinterpret_cast<float*>(scratch_->address());
}

}  // namespace millrace::cuda
