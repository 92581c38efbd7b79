#pragma once

#include <cuda_runtime.h>

// Takes the place of its namesake in src/.
namespace millrace::cuda {

inline uint4* shared_memory() { return reinterpret_cast<uint4*>(emulator::shared_bytes()); }
inline uint32_t held_for_warp(uint32_t value) { return value; }
inline void* held_shared_memory() { return shared_memory(); }
inline void release_next_kernel() {}
inline void await_earlier_kernels() {}
inline void prefetch_line(const void* /*global*/) {}

template <int kBytes>
void start_copy(void* shared, const void* global, uint32_t valid_bytes) {
  emulator::start_copy(shared, global, kBytes, valid_bytes);
}

using emulator::end_copy_group;

template <int kLatest>
void await_copy_groups() {
  emulator::await_copy_groups(kLatest);
}

// The kernels only multiply by powers of two, so nothing is left to round.
inline uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  const float lower = __uint_as_float(left << 16) * __uint_as_float(right << 16);
  const float upper = __uint_as_float(left & 0xffff0000) * __uint_as_float(right & 0xffff0000);
  return __float_as_uint(lower) >> 16 | __float_as_uint(upper);
}

}  // namespace millrace::cuda
