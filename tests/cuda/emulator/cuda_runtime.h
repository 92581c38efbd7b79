#pragma once

#include <cstdlib>
#include <cstring>
#include <vector>

#include "cuda_language.h"

// The part of CUDA's runtime that the backend uses. All work is done by the time its call returns.

constexpr int CUDART_VERSION = 13000;
constexpr unsigned cudaStreamNonBlocking = 1, cudaHostAllocMapped = 2, cudaHostRegisterPortable = 1,
                   cudaEventDisableTiming = 2, cudaMemcpyDefault = 4, cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
                   cudaLaunchAttributeProgrammaticStreamSerialization = 6;

enum cudaError_t : uint8_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
  cudaErrorNotReady,
  cudaErrorLaunchFailure,
};

using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;
using dim3 = millrace::emulator::Index;

struct cudaDeviceProp {
  const char* name = "emulated GPU";
  int major = 9;
  int minor = 0;
  size_t totalGlobalMem = size_t{4} << 30;
  size_t sharedMemPerBlockOptin = size_t{227} << 10;
  int multiProcessorCount = 4;
  int integrated = 0;
};

struct cudaFuncAttributes {
  int ptxVersion = 90;
};

struct cudaLaunchAttribute {
  unsigned id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace millrace::emulator {

// Tests may change it.
struct Machine {
  int driver_version = CUDART_VERSION;
  std::vector<cudaDeviceProp> gpus = {{}};
  cudaError_t failure = cudaSuccess;  // Of every launch, copy and wait.
};

inline Machine machine;

}  // namespace millrace::emulator

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "emulated failure";
}

inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = millrace::emulator::machine.driver_version;
  return cudaSuccess;
}

inline cudaError_t cudaGetDeviceCount(int* count) {
  if (millrace::emulator::machine.driver_version < CUDART_VERSION) return cudaErrorInsufficientDriver;
  *count = static_cast<int>(millrace::emulator::machine.gpus.size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  *properties = millrace::emulator::machine.gpus.at(ordinal);
  return cudaSuccess;
}

inline cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = cudaDeviceProp().totalGlobalMem;
  return cudaSuccess;
}

inline cudaError_t cudaMalloc(void** address, size_t size_bytes) {
  if (size_bytes > cudaDeviceProp().totalGlobalMem || ::posix_memalign(address, 256, size_bytes) != 0)
    return cudaErrorMemoryAllocation;
  std::memset(*address, 0xff, size_bytes);
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* address) {
  std::free(address);
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t size_bytes, cudaStream_t /*stream*/) {
  std::memset(to, byte, size_bytes);
  return millrace::emulator::machine.failure;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size_bytes, unsigned /*kind*/,
                                   cudaStream_t /*stream*/) {
  std::memcpy(to, from, size_bytes);
  return millrace::emulator::machine.failure;
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = reinterpret_cast<cudaEvent_t>(&millrace::emulator::machine);
  return cudaSuccess;
}

template <typename Operands>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Operands), const Operands& operands) {
  millrace::emulator::run_grid(config->gridDim, config->blockDim.x, config->dynamicSmemBytes,
                               [&] { kernel(operands); });
  return millrace::emulator::machine.failure;
}

inline cudaError_t cudaHostAlloc(void** address, size_t size_bytes, unsigned /*flags*/) {
  return cudaMalloc(address, size_bytes);
}
inline constexpr auto cudaFreeHost = cudaFree;

inline constexpr auto emulated_success = [](auto&&...) { return cudaSuccess; };
inline constexpr auto cudaGetLastError = emulated_success, cudaSetDevice = emulated_success,
                      cudaStreamCreateWithFlags = emulated_success, cudaStreamDestroy = emulated_success,
                      cudaFuncSetAttribute = emulated_success, cudaFuncGetAttributes = emulated_success,
                      cudaHostRegister = emulated_success, cudaHostUnregister = emulated_success,
                      cudaEventRecord = emulated_success, cudaEventDestroy = emulated_success,
                      cudaStreamWaitEvent = emulated_success;

inline constexpr auto emulated_wait = [](auto&&...) { return millrace::emulator::machine.failure; };
inline constexpr auto cudaDeviceSynchronize = emulated_wait, cudaStreamSynchronize = emulated_wait,
                      cudaEventSynchronize = emulated_wait, cudaEventQuery = emulated_wait;
