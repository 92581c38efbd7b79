#pragma once

#include "compute/cuda/device_math.cuh"

namespace millrace::cuda {

// A block's tile of a product in plain float32. A warp has `kWarpRows` rows, and a lane every 32nd of 128 columns.
// Each step of k is one chain of the sums.
template <uint32_t kWarpRows>
struct PlainTile {
  static constexpr uint32_t kWarps = 8;
  static constexpr uint32_t kThreads = kWarps * kWarpLanes;
  static constexpr uint32_t kRows = kWarps * kWarpRows;
  static constexpr uint32_t kLaneColumns = 4;
  static constexpr uint32_t kColumns = kLaneColumns * kWarpLanes;
  static constexpr uint32_t kDepth = arithmetic::kChainTerms;

  struct alignas(16) Shared {
    float left[kRows][kDepth];
    float right[kDepth][kColumns + 1];  // Padded, so that neither direction meets one bank twice.
  };

  float sums[kWarpRows][kLaneColumns] = {};

  __device__ static uint32_t row(uint32_t index) { return warp_index() * kWarpRows + index; }
  __device__ static uint32_t column(uint32_t index) { return index * kWarpLanes + lane_index(); }

  // sums += left(row, k) . right(k, column), by the whole block. `kAlongK` says how `right` lies in memory.
  template <bool kAlongK, typename Left, typename Right>
  __device__ void accumulate(Shared& shared, uint32_t rows, uint32_t columns, uint32_t depth, Left left, Right right) {
    constexpr uint32_t kLoads = kDepth * kColumns / kThreads;
    const auto k_of = [](uint32_t load) {
      return kAlongK ? lane_index() : load / kLaneColumns * kWarps + warp_index();
    };
    const auto column_of = [](uint32_t load) {
      return kAlongK ? load * kWarps + warp_index() : column(load % kLaneColumns);
    };
    float next_left[kWarpRows];
    float next_right[kLoads];
    const auto fetch = [&](uint32_t first) {
#pragma unroll
      for (uint32_t index = 0; index < kWarpRows; ++index) {
        const uint32_t k = first + lane_index();
        next_left[index] = row(index) < rows && k < depth ? left(row(index), k) : 0;
      }
#pragma unroll
      for (uint32_t load = 0; load < kLoads; ++load) {
        const uint32_t k = first + k_of(load);
        next_right[load] = column_of(load) < columns && k < depth ? right(k, column_of(load)) : 0;
      }
    };

    fetch(0);
    for (uint32_t first = 0; first < depth; first += kDepth) {
#pragma unroll
      for (uint32_t index = 0; index < kWarpRows; ++index) shared.left[row(index)][lane_index()] = next_left[index];
#pragma unroll
      for (uint32_t load = 0; load < kLoads; ++load) shared.right[k_of(load)][column_of(load)] = next_right[load];
      __syncthreads();
      fetch(first + kDepth);
      if (row(0) < rows) multiply(shared);
      __syncthreads();
    }
  }

 private:
  __device__ void multiply(const Shared& shared) {
    float chains[kWarpRows][kLaneColumns] = {};
#pragma unroll
    for (uint32_t k = 0; k < kDepth; ++k) {
#pragma unroll
      for (uint32_t across = 0; across < kLaneColumns; ++across) {
#pragma unroll
        for (uint32_t down = 0; down < kWarpRows; ++down)
          chains[down][across] = fmaf(shared.left[row(down)][k], shared.right[k][column(across)], chains[down][across]);
      }
    }
#pragma unroll
    for (uint32_t index = 0; index < kWarpRows * kLaneColumns; ++index)
      sums[index / kLaneColumns][index % kLaneColumns] += chains[index / kLaneColumns][index % kLaneColumns];
  }
};

}  // namespace millrace::cuda
