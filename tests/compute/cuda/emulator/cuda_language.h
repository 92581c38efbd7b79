#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "threads.h"

// The part of CUDA C++ that the kernels use.

#define __device__
#define __forceinline__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

inline const auto& threadIdx = millrace::emulator::place.thread;
inline const auto& blockIdx = millrace::emulator::place.block;
inline const auto& blockDim = millrace::emulator::place.block_size;
inline const auto& gridDim = millrace::emulator::place.grid_size;

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using std::isnan;
inline uint32_t min(uint32_t left, uint32_t right) { return std::min(left, right); }
inline uint32_t max(uint32_t left, uint32_t right) { return std::max(left, right); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __popc(uint32_t bits) { return std::popcount(bits); }

// Threads take turns.
inline uint32_t atomicAdd(uint32_t* total, uint32_t more) { return std::exchange(*total, *total + more); }

template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t result = 0;
  for (uint32_t byte = 0; byte < 4; ++byte)
    result |= ((uint64_t{high} << 32 | low) >> (choices >> 4 * byte & 7) * 8 & 255) << 8 * byte;
  return result;
}

inline int __syncthreads_or(int yes) { return millrace::emulator::meet_block(yes != 0) ? 1 : 0; }
inline void __syncthreads() { __syncthreads_or(0); }
inline void __syncwarp() { millrace::emulator::meet_warp({}); }

inline float __shfl_xor_sync(uint32_t /*lanes*/, float value, uint32_t flip) {
  const uint32_t other = (threadIdx.x % 32) ^ flip;
  return __uint_as_float(millrace::emulator::meet_warp({__float_as_uint(value)})[other][0]);
}

inline uint32_t __reduce_max_sync(uint32_t /*lanes*/, uint32_t value) {
  return std::ranges::max(millrace::emulator::meet_warp({value}))[0];
}

inline uint32_t __reduce_add_sync(uint32_t /*lanes*/, uint32_t value) {
  uint32_t sum = 0;
  for (const auto& words : millrace::emulator::meet_warp({value})) sum += words[0];
  return sum;
}

inline uint32_t __ballot_sync(uint32_t /*lanes*/, bool yes) {
  uint32_t votes = 0;
  for (const auto& words : millrace::emulator::meet_warp({yes ? 1U << threadIdx.x % 32 : 0})) votes |= words[0];
  return votes;
}
