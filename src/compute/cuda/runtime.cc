#include "compute/cuda/runtime.h"

#include "base/error.h"
#include "base/units.h"

namespace millrace::cuda {
namespace {

std::string remedy_for(cudaError_t status) {
  constexpr const char* kBuildForIt = "build with scripts/build -DCMAKE_CUDA_ARCHITECTURES=native";
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "close other programs, lower --gpu-memory and --memory";
    case cudaErrorUnsupportedPtxVersion:
      return fmt::format("update the NVIDIA driver to one for CUDA {}.{}, {}", CUDART_VERSION / 1000,
                         CUDART_VERSION % 1000 / 10, kBuildForIt);
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return kBuildForIt;
    default:
      return "check it with nvidia-smi and start again";
  }
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise a later call would report it again.
  fail("the GPU failed to {}: {}; {}{}", action, cudaGetErrorString(status), remedy_for(status), kOrUseTheCpu);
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

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "order its work");
  return {event, cudaEventDestroy};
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
