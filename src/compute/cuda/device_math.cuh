#pragma once

#include "compute/arithmetic.h"
#include "compute/cuda/kernels.h"
#include "compute/cuda/ptx.cuh"

// What the kernels share. They give the bits of compute/reference.cc, whatever the grid.
namespace millrace::cuda {

using arithmetic::sigmoid;

inline constexpr uint32_t kWarpLanes = 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;

__device__ inline uint32_t lane_index() { return threadIdx.x % kWarpLanes; }
__device__ inline uint32_t warp_index() { return threadIdx.x / kWarpLanes; }
__device__ inline float* row_of(const Rows& rows, size_t row) { return rows.data + row * rows.stride; }

// By a whole block, before begin_kernel(). A short kernel would otherwise wait for memory once for each thing it reads.
__device__ inline void prefetch_floats(const float* values, size_t count) {
  constexpr uint32_t kLineFloats = 32;
  for (size_t first = threadIdx.x * kLineFloats; first < count; first += blockDim.x * kLineFloats)
    prefetch_line(values + first);
}

// How a kernel starts, unless it has weights to copy early.
__device__ inline void begin_kernel() {
  release_next_kernel();
  await_earlier_kernels();
}

// The end of a sum over one row, by a whole warp. A lane has every 32nd of its chains, and those beyond are zero.
template <uint32_t kChains>
__device__ inline float finish_row_sum(float (&chains)[kChains]) {
#pragma unroll
  for (uint32_t half = kChains / 2; half > 0; half /= 2) {
#pragma unroll
    for (uint32_t index = 0; index < half; ++index) chains[index] += chains[index + half];
  }
  float value = chains[0];
#pragma unroll
  for (uint32_t distance = kWarpLanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Passes over NaN.
__device__ inline float maximum_of_lanes(float value) {
#pragma unroll
  for (uint32_t distance = kWarpLanes / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

}  // namespace millrace::cuda
