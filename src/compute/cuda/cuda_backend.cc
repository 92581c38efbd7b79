#include "compute/cuda/cuda_backend.h"

#include <cstring>

#include "base/error.h"

namespace millrace::cuda {
namespace {

// Up to this size, kernels make a copy, so that it does not wait behind the link's large copies.
constexpr size_t kMaxQueuedCopyBytes = kMostListBytes;
// The driver packs these itself, and compute-sanitizer then knows their bounds.
constexpr size_t kMostUnpooledBytes = GpuHeap::kDriverStepBytes / 2;

}  // namespace

// A failure here is one that stays, so the next call reports it.
void CudaBackend::wait_for_all_streams() const {
  cudaSetDevice(ordinal_);
  cudaDeviceSynchronize();
}

std::string CudaBackend::description() const {
  return fmt::format("GPU {} ({}, {})", ordinal_, queue_.gpu().name, format_bytes(queue_.gpu().totalGlobalMem));
}

std::unique_ptr<Buffer> CudaBackend::allocate(size_t size_bytes) {
  queue_.select();
  std::unique_ptr<Buffer> memory;
  if (size_bytes <= kMostUnpooledBytes) {
    memory = std::make_unique<DeviceMemory>(size_bytes);
  } else {
    memory = heap_.allocate(size_bytes);
  }
  // Zeroed before this returns, since the link's copies are not ordered against the queue.
  if (size_bytes > 0) check(cudaMemsetAsync(memory->address(), 0, size_bytes, clearing_.get()), "clear its memory");
  check(cudaStreamSynchronize(clearing_.get()), "clear its memory");
  return memory;
}

void CudaBackend::copy_and_wait(const void* from, void* to, size_t size_bytes) {
  queue_.select();
  if (size_bytes > 0) check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, queue_.stream()), "copy");
  queue_.finish();
}

void CudaBackend::upload(std::span<const std::byte> host, void* destination) {
  if (host.size() > kMaxQueuedCopyBytes) return copy_and_wait(host.data(), destination, host.size());
  if (!host.empty()) queue_.stage(host, static_cast<std::byte*>(destination));
}

void CudaBackend::download(const void* source, std::span<std::byte> host) {
  if (host.empty() || host.size() > kMaxQueuedCopyBytes) return copy_and_wait(source, host.data(), host.size());
  std::byte* mapped = queue_.take_mapped(host.size());
  copy_bytes(queue_, static_cast<const std::byte*>(source), mapped, host.size());
  queue_.finish();
  std::memcpy(host.data(), mapped, host.size());
}

void CudaBackend::multiply(const Matrix& weights, Rows input, Rows output) {
  require(input.count == output.count, "a product has an output row for each input row");
  if (weights.format == WeightFormat::kF32) return multiply_plainly(queue_, {weights, input, output});
  const ListedProduct product{weights, 0, output};
  cuda::multiply(queue_, {&product, 1}, input, {});
}

const Route* CudaBackend::queue_routes(const RouterWeights& weights, Rows logits) {
  auto* mapped = reinterpret_cast<Route*>(queue_.take_mapped(logits.count * weights.experts_per_row * sizeof(Route)));
  cuda::route(queue_, weights, logits, mapped);
  return mapped;
}

}  // namespace millrace::cuda
