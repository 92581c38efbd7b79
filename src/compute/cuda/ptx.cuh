#pragma once

#include <cstddef>
#include <cstdint>

// The instructions that CUDA C++ has no plain words for.
namespace millrace::cuda {

// The launch's Grid::shared_bytes.
__device__ inline uint4* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return dynamic_shared;
}

// A value that a whole warp shares. The compiler keeps it, where it would work a plain one out again at each use.
__device__ inline uint32_t held_for_warp(uint32_t value) { return __shfl_sync(0xffffffff, value, 0); }

__device__ inline void* held_shared_memory() {
  return __cvta_shared_to_generic(held_for_warp(static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory()))));
}

// Lets the next kernel start, so that its launch and its first reads of weights overlap this one.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts to bring the 128 bytes around this address into the L2 cache.
__device__ inline void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Starts to copy an aligned 16 or 4 bytes into shared memory, or zeros if `valid_bytes` is 0.
template <int kBytes>
__device__ inline void start_copy(void* shared, const void* global, uint32_t valid_bytes) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(global), "r"(valid_bytes) : "memory");
  }
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest few.
template <int kLatest>
__device__ inline void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

// Two BF16 products. Subnormals are kept.
__device__ inline uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(left), "r"(right), "r"(0x80008000U));
  return product;
}

}  // namespace millrace::cuda
