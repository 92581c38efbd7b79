#include "backend/cuda/gpu.h"

#include "backend/cuda/cuda_backend.h"
#include "base/error.h"

namespace millrace {
namespace {

// BF16 on tensor cores and asynchronous copies came with Ampere.
constexpr int kLeastMajorCapability = 8;

GpuSearch explain_no_gpu(cudaError_t status) {
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) != cudaSuccess || driver_version == 0)
    return {std::nullopt, "no NVIDIA driver is installed", "install the driver"};
  if (status == cudaErrorInsufficientDriver) {
    return {std::nullopt,
            fmt::format("the NVIDIA driver is for CUDA {} and this build for {}", driver_version / 1000,
                        CUDART_VERSION / 1000),
            "update the driver"};
  }
  if (status == cudaSuccess || status == cudaErrorNoDevice)
    return {std::nullopt, "the NVIDIA driver shows no GPU", "check nvidia-smi and CUDA_VISIBLE_DEVICES"};
  return {std::nullopt, fmt::format("CUDA did not start: {}", cudaGetErrorString(status)), "check nvidia-smi"};
}

}  // namespace

GpuSearch find_gpu(std::optional<int> wanted) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0)
    return explain_no_gpu(status);
  if (wanted && *wanted >= count)
    return {std::nullopt, fmt::format("there is no GPU {}", *wanted), fmt::format("choose from 0 to {}", count - 1)};

  GpuSearch found;
  size_t most_bytes = 0;
  for (int ordinal = wanted.value_or(0); ordinal <= wanted.value_or(count - 1); ++ordinal) {
    const cudaDeviceProp gpu = cuda::properties_of(ordinal);
    if (gpu.major < kLeastMajorCapability && !found.ordinal) {
      found = {std::nullopt,
               fmt::format("{} has compute capability {}.{}, below {}.0", gpu.name, gpu.major, gpu.minor,
                           kLeastMajorCapability),
               "use an RTX 30 series card or a later one"};
    } else if (gpu.major >= kLeastMajorCapability && gpu.totalGlobalMem > most_bytes) {
      most_bytes = gpu.totalGlobalMem;
      found = {ordinal, count == 1 ? "it is the only GPU" : "no usable GPU has more memory"};
    }
  }
  return found;
}

std::unique_ptr<Backend> make_cuda_backend(int ordinal, const Cancellation& cancellation) {
  return std::make_unique<cuda::CudaBackend>(ordinal, cancellation);
}

}  // namespace millrace
