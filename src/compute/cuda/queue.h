#pragma once

#include <algorithm>
#include <span>
#include <unordered_map>

#include "base/cancellation.h"
#include "base/units.h"
#include "compute/cuda/runtime.h"

namespace millrace::cuda {

// A list for a kernel. A short one travels in the kernel's parameters, which saves a copy ahead of the launch.
template <typename T, size_t kInlineCount>
struct List {
  const T* staged = nullptr;
  T items[kInlineCount] = {};

  // Two reads, since a choice between the addresses would make the read of a parameter a slow one.
  constexpr T operator[](size_t index) const {
    T item = items[index < kInlineCount ? index : 0];
    if (staged != nullptr) item = staged[index];
    return item;
  }
};

struct Grid {
  size_t x = 1;
  size_t y = 1;
  size_t z = 1;
  size_t threads = 0;
  size_t shared_bytes = 0;
};

// The stream of one GPU's operations, and the memory that they use in passing.
class Queue {
 public:
  Queue(int ordinal, const Cancellation& cancellation);

  const cudaDeviceProp& gpu() const { return gpu_; }
  // Makes this GPU the calling thread's.
  void select() const { check(cudaSetDevice(ordinal_), "start"); }
  cudaStream_t stream() const { return stream_.get(); }
  void finish();

  // A kernel may start while earlier ones run. It must call await_earlier_kernels() before it writes anything, or
  // reads anything but weights and lists. An empty grid launches nothing.
  template <typename Operands>
  void launch(void (*kernel)(Operands), const Grid& grid, const Operands& operands) {
    if (grid.x * grid.y * grid.z == 0) return;
    const cudaLaunchConfig_t config = configure(reinterpret_cast<const void*>(kernel), grid);
    check(cudaLaunchKernelEx(&config, kernel, operands), "launch a kernel");
  }
  // The next kernel starts only when all before it have ended.
  void forbid_overlap() { may_overlap_ = false; }

  // Announces that the next launch is a product, and says whether it has nothing to do with those that may still run.
  bool may_run_beside_last(Rows input, Rows output);

  // Valid for the next launch, which may have two lists.
  template <typename T, size_t kInlineCount>
  void fill(List<T, kInlineCount>& list, std::span<const std::type_identity_t<T>> items) {
    if (items.size() <= kInlineCount) {
      std::copy(items.begin(), items.end(), list.items);
    } else {
      list.staged = reinterpret_cast<const T*>(stage(std::as_bytes(items), nullptr));
    }
  }
  // Queues a copy of at most kMostListBytes. It is a kernel, so it does not wait behind the link's large copies.
  std::byte* stage(std::span<const std::byte> host, std::byte* destination);
  // At most kMostListBytes of the host's memory, which kernels can write. Valid until lists have gone round the ring.
  std::byte* take_mapped(size_t size_bytes);

  // Valid until the next call.
  float* scratch(size_t floats);

 private:
  cudaLaunchConfig_t configure(const void* kernel, const Grid& grid);

  int ordinal_;
  const Cancellation& cancellation_;
  cudaDeviceProp gpu_;
  std::unique_ptr<std::byte, cudaError_t (*)(void*)> host_ring_{nullptr, cudaFreeHost};
  std::unique_ptr<DeviceMemory> device_ring_;
  size_t ring_used_bytes_ = 0;
  std::unique_ptr<DeviceMemory> scratch_;
  std::unordered_map<const void*, size_t> allowed_shared_bytes_;  // By kernel.
  cudaLaunchAttribute overlap_{};
  bool may_overlap_ = false;
  // The last product that had to wait and those since, unless another kernel has followed.
  std::vector<std::pair<Rows, Rows>> running_products_;
  bool next_is_product_ = false;
  Stream stream_;  // Last, so that its work ends before its memory goes.
};

}  // namespace millrace::cuda
