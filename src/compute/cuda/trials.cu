// Kernels that find out what the GPU can do.
#include "compute/cuda/device_math.cuh"

namespace millrace::cuda {
namespace {

constexpr uint32_t kThreads = 256;
constexpr uint32_t kThreadLoads = 8;
constexpr uint32_t kChains = 8;
constexpr uint32_t kChainSteps = 4096;

struct Trial {
  uint4* memory;
};

__global__ void read_words(const __grid_constant__ Trial trial) {
  begin_kernel();
  uint32_t mixed = 0;
#pragma unroll
  for (uint32_t load = 0; load < kThreadLoads; ++load) {
    const uint4 words = trial.memory[(size_t{blockIdx.x} * kThreadLoads + load) * kThreads + threadIdx.x];
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  // A write that the compiler cannot rule out keeps the work.
  if (mixed == 0x9e3779b9) trial.memory->x = 0;
}

__global__ void run_chains(const __grid_constant__ Trial trial) {
  begin_kernel();
  // Varied bits, since zeros take less power and so run faster.
  const float factor = -1 + static_cast<float>(threadIdx.x + 1) * 1e-5F;
  float sums[kChains];
#pragma unroll
  for (uint32_t chain = 0; chain < kChains; ++chain) sums[chain] = factor * static_cast<float>(chain + 2);
#pragma unroll 64
  for (uint32_t step = 0; step < kChainSteps; ++step) {
#pragma unroll
    for (float& sum : sums) sum = fmaf(sum, factor, 0.3F);
  }
#pragma unroll
  for (const float sum : sums) {
    if (isnan(sum)) trial.memory->x = 0;
  }
}

}  // namespace

int compiled_capability() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(read_words)), "load this build's kernels");
  return attributes.ptxVersion;
}

void read_memory(Queue& queue, const Buffer& memory) {
  queue.launch(read_words, {.x = memory.size_bytes() / sizeof(uint4) / kThreadLoads / kThreads, .threads = kThreads},
               {reinterpret_cast<uint4*>(memory.address())});
}

double spin_arithmetic(Queue& queue) {
  const size_t blocks = size_t{16} * queue.gpu().multiProcessorCount;
  queue.launch(run_chains, {.x = blocks, .threads = kThreads}, {reinterpret_cast<uint4*>(queue.scratch(4))});
  return 2 * static_cast<double>(blocks * kThreads * kChains * kChainSteps);
}

}  // namespace millrace::cuda
