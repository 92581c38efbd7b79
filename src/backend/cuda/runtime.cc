#include "backend/cuda/runtime.h"

#include "base/error.h"
#include "base/units.h"

namespace millrace::cuda {

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise a later call would report it again.
  fail("the GPU failed to {}: {}; {}, or use --device cpu", action, cudaGetErrorString(status),
       status == cudaErrorMemoryAllocation ? "close other programs, lower --gpu-memory and --memory"
                                           : "check it with nvidia-smi and start again");
}

void check_limit(size_t count, size_t most, std::string_view things) {
  if (count > most) fail("this model needs {} {}, and the GPU takes at most {}; use --device cpu", count, things, most);
}

cudaDeviceProp properties_of(int ordinal) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe itself");
  return properties;
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "start");
  return {stream, [](cudaStream_t ended) {
            cudaStreamSynchronize(ended);
            cudaStreamDestroy(ended);
          }};
}

DeviceMemory::DeviceMemory(size_t size_bytes) : size_bytes_(size_bytes) {
  if (size_bytes > 0) check(cudaMalloc(&address_, size_bytes), "allocate " + format_bytes(size_bytes));
}

DeviceMemory::~DeviceMemory() {
  // A failure here is one that stays, so the next call reports it.
  cudaDeviceSynchronize();
  cudaFree(address_);
}

}  // namespace millrace::cuda
