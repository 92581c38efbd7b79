#include "compute/cuda/search.h"

#include <algorithm>

#include "base/error.h"
#include "compute/cuda/cuda_backend.h"
#include "compute/kernel_trial.h"

namespace millrace {
namespace {

// BF16 arithmetic and asynchronous copies came with Ampere.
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

struct Candidate {
  int ordinal;
  cudaDeviceProp gpu;
};

// Why it failed, if it did.
std::optional<GpuSearch> try_gpu(const Candidate& candidate) {
  const auto failed = [&](std::string_view cause, std::string_view remedy) {
    // The failed context would keep its memory for as long as this process runs.
    if (cudaSetDevice(candidate.ordinal) == cudaSuccess) cudaDeviceReset();
    cudaGetLastError();
    return GpuSearch{
        std::nullopt,
        fmt::format("GPU {} ({}) did not pass its trial: {}", candidate.ordinal, candidate.gpu.name, cause),
        std::string(remedy)};
  };
  try {
    run_kernel_trial(*make_cuda_backend(candidate.ordinal));
    return std::nullopt;
  } catch (const Error& error) {
    return failed(cause_of(error.what()), without_cpu_remedy(remedy_of(error.what())));
  }
}

}  // namespace

GpuSearch find_gpu(std::optional<int> wanted) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0)
    return explain_no_gpu(status);
  if (wanted && *wanted >= count)
    return {std::nullopt, fmt::format("there is no GPU {}", *wanted), fmt::format("choose from 0 to {}", count - 1)};

  std::vector<Candidate> candidates;
  for (int ordinal = wanted.value_or(0); ordinal <= wanted.value_or(count - 1); ++ordinal)
    candidates.push_back({ordinal, cuda::properties_of(ordinal)});
  std::stable_sort(candidates.begin(), candidates.end(), [](const Candidate& left, const Candidate& right) {
    return left.gpu.totalGlobalMem > right.gpu.totalGlobalMem;
  });

  GpuSearch none;
  std::vector<std::string> failures;
  for (const Candidate& candidate : candidates) {
    const cudaDeviceProp& gpu = candidate.gpu;
    if (gpu.major < kLeastMajorCapability) {
      if (!none.reason.empty()) continue;
      none = {std::nullopt,
              fmt::format("{} has compute capability {}.{}, below {}.0", gpu.name, gpu.major, gpu.minor,
                          kLeastMajorCapability),
              "use an RTX 30 series card or a later one"};
    } else if (const std::optional<GpuSearch> failure = try_gpu(candidate)) {
      if (failures.empty()) none = *failure;
      failures.push_back(fmt::format("{}; {}", failure->reason, failure->remedy));
    } else {
      return {candidate.ordinal, count == 1 ? "it is the only GPU" : "no usable GPU has more memory", "", failures};
    }
  }
  none.failures = failures;
  return none;
}

int count_gpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::unique_ptr<Backend> make_cuda_backend(int ordinal, const Cancellation& cancellation) {
  return std::make_unique<cuda::CudaBackend>(ordinal, cancellation);
}

}  // namespace millrace
