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

__global__ void chain_tiles(const __grid_constant__ Trial trial) {
  begin_kernel();
  // Varied bits near 1, since zeros take less power and so run faster.
  const auto pair = [](uint32_t salt) { return ((threadIdx.x + salt) * 0x9e3779b9 & 0x807f807f) | 0x3f003f00; };
  float sums[kChains][4] = {};
  for (uint32_t step = 0; step < kChainSteps; ++step) {
#pragma unroll
    for (uint32_t chain = 0; chain < kChains; ++chain)
      multiply_tiles(sums[chain], {pair(1), pair(2)}, {pair(3), pair(4)}, {pair(5 + chain), pair(20 + chain)});
  }
#pragma unroll
  for (const auto& tile : sums) {
    if (isnan(tile[0])) trial.memory->x = 0;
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

double spin_tensor_cores(Queue& queue) {
  constexpr double kTileOperations = 2 * 16 * 8 * 16;
  constexpr double kTermsOfAFloat = 3;
  const size_t blocks = size_t{4} * queue.gpu().multiProcessorCount;
  queue.launch(chain_tiles, {.x = blocks, .threads = kThreads}, {reinterpret_cast<uint4*>(queue.scratch(4))});
  const size_t tiles = blocks * (kThreads / kWarpLanes) * kChains * kChainSteps;
  return static_cast<double>(tiles) * kTileOperations / kTermsOfAFloat;
}

}  // namespace millrace::cuda
