#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "base/require.h"
#include "compute/gpu_backend.h"

// CUDA's runtime with owners and errors. Kernels' files use these, since nvcc cannot compile base/error.h with fmt 9.
namespace millrace::cuda {

// Throws an Error unless all is well. `action` completes "the GPU failed to".
void check(cudaError_t status, std::string_view action);

cudaDeviceProp properties_of(int ordinal);

// Waits for its work before it goes.
using Stream = std::shared_ptr<std::remove_pointer_t<cudaStream_t>>;
Stream make_stream();

using Event = std::shared_ptr<std::remove_pointer_t<cudaEvent_t>>;
Event make_event();

// Of the current GPU, and not zeroed. Freeing it waits for all of that GPU's work.
class DeviceMemory final : public Buffer {
 public:
  explicit DeviceMemory(size_t size_bytes);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory() override;

  std::byte* address() const override { return static_cast<std::byte*>(address_); }
  size_t size_bytes() const override { return size_bytes_; }

 private:
  void* address_ = nullptr;
  size_t size_bytes_;
};

}  // namespace millrace::cuda
