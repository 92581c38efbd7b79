#pragma once

#include "compute/cuda/product_stages.cuh"

// Products with many rows, whose limit is arithmetic. A block takes one group of columns at a time. Each thread decodes
// it for one output, and then runs its chains for eight outputs by eight rows in registers.
namespace millrace::cuda {

inline constexpr uint32_t kWideOutputs = 128;
inline constexpr uint32_t kWideRows = 64;
inline constexpr uint32_t kGroupChunks = kGroupColumns / 4;

// Two of these fit a consumer card's multiprocessor. The halves alternate, so one barrier a group is enough.
struct WideShared {
  float4 weights[2][kGroupColumns][kWideOutputs / 4];
  float4 inputs[2][kWideRows][kGroupChunks];  // A row's chunk c is at c ^ row % 8, which spreads rows over the banks.
  float4 scales[2][kWideOutputs / 4];
};

// A thread has every eighth of the block's first 8 x `kThreadRows` rows.
template <typename Decoder, uint32_t kThreadRows>
class WideBlock {
 public:
  __device__ WideBlock(const Products<Decoder>& products, const ProductJob& job)
      : products_(products),
        job_(job),
        shared_(*static_cast<WideShared*>(held_shared_memory())),
        first_row_(blockIdx.y * kWideRows),
        decoded_output_(min(blockIdx.x * kWideOutputs + threadIdx.x, products.outputs - 1)) {}

  __device__ void run() {
    const uint32_t groups = products_.columns / kGroupColumns;
    decoder_.start(job_.tables, decoded_output_);
    load_weights(0);
#pragma unroll
    for (uint32_t index = 0; index < kFetchedRows; ++index)
      input_rows_[index] = products_.input_row(job_, min(first_row_ + fetched_row(index), job_.rows - 1));
    if (!products_.is_independent) await_earlier_kernels();
    release_next_kernel();
    prepare(0, groups);
#pragma unroll 1
    for (uint32_t group = 0; group < groups; ++group) {
      await_copy_groups<0>();
      __syncthreads();
      if (group + 1 < groups) prepare(group + 1, groups);
      multiply(group % 2);
    }
    write();
  }

 private:
  static constexpr uint32_t kFetchedRows = 8 * kThreadRows * kGroupChunks / kWideOutputs;

  // Shared memory serves a read in half the time if each lane has the address of the lane one or two away.
  __device__ static uint32_t thread_row() { return lane_index() % 2 + lane_index() / 8 * 2; }
  // The thread has this run of four outputs, and the fourth after it.
  __device__ static uint32_t thread_run() { return warp_index() * 8 + lane_index() / 2 % 4; }
  __device__ static uint32_t fetched_row(uint32_t index) { return (index * kWideOutputs + threadIdx.x) / kGroupChunks; }

  __device__ void load_weights(uint32_t group) {
    const auto* chunks = reinterpret_cast<const uint4*>(job_.values + size_t{decoded_output_} * products_.row_bytes);
#pragma unroll
    for (uint32_t index = 0; index < Decoder::kChunks; ++index)
      loaded_.set_chunk(index, __ldg(chunks + group * Decoder::kChunks + index));
    loaded_.first_column = group * kGroupColumns;
    loaded_.exists = true;
    if constexpr (Decoder::kIsMxfp4) {
      const auto* scales = reinterpret_cast<const uint8_t*>(job_.tables.scales);
      loaded_.scale = __ldg(scales + size_t{decoded_output_} * (products_.columns / kGroupColumns) + group);
    }
  }

  // Puts a group's inputs and its loaded weights in shared memory, and starts to load the next weights.
  __device__ void prepare(uint32_t group, uint32_t groups) {
    const uint32_t chunk = threadIdx.x % kGroupChunks;
    const auto* input = reinterpret_cast<const std::byte*>(products_.input + group * kGroupColumns + chunk * 4);
#pragma unroll
    for (uint32_t index = 0; index < kFetchedRows; ++index) {
      start_copy<kChunkBytes>(&shared_.inputs[group % 2][fetched_row(index)][chunk ^ fetched_row(0) % 8],
                              input + size_t{input_rows_[index]} * products_.input_stride_bytes, kChunkBytes);
    }
    end_copy_group();
    GroupWeights weights;
    decoder_.decode(job_.tables, loaded_, weights);
#pragma unroll
    for (uint32_t column = 0; column < kGroupColumns; ++column)
      reinterpret_cast<float*>(shared_.weights[group % 2][column])[threadIdx.x] = weights[column];
    if constexpr (Decoder::kIsMxfp4)
      reinterpret_cast<float*>(shared_.scales[group % 2])[threadIdx.x] = arithmetic::mxfp4_scale(loaded_.scale);
    if (group + 1 < groups) load_weights(group + 1);
  }

  __device__ static void read_outputs(const float4* runs, float (&values)[8]) {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const float4 run = runs[thread_run() + 4 * half];
      values[4 * half] = run.x;
      values[4 * half + 1] = run.y;
      values[4 * half + 2] = run.z;
      values[4 * half + 3] = run.w;
    }
  }

  __device__ void multiply(uint32_t half) {
    float chains[kThreadRows][8] = {};
#pragma unroll 4
    for (uint32_t chunk = 0; chunk < kGroupChunks; ++chunk) {
      float4 inputs[kThreadRows];
#pragma unroll
      for (uint32_t row = 0; row < kThreadRows; ++row)
        inputs[row] = shared_.inputs[half][8 * row + thread_row()][chunk ^ thread_row()];
#pragma unroll
      for (uint32_t column = 0; column < 4; ++column) {
        float weights[8];
        read_outputs(shared_.weights[half][4 * chunk + column], weights);
#pragma unroll
        for (uint32_t row = 0; row < kThreadRows; ++row) {
          const float input[] = {inputs[row].x, inputs[row].y, inputs[row].z, inputs[row].w};
#pragma unroll
          for (uint32_t output = 0; output < 8; ++output)
            chains[row][output] = fmaf(input[column], weights[output], chains[row][output]);
        }
      }
    }
    float scales[8] = {};
    if constexpr (Decoder::kIsMxfp4) read_outputs(shared_.scales[half], scales);
#pragma unroll
    for (uint32_t index = 0; index < 8 * kThreadRows; ++index) {
      float& total = totals_[index / 8][index % 8];
      const float chain = chains[index / 8][index % 8];
      total = Decoder::kIsMxfp4 ? fmaf(chain, scales[index % 8], total) : total + chain;
    }
  }

  __device__ void write() {
#pragma unroll
    for (uint32_t index = 0; index < 8 * kThreadRows; ++index) {
      const uint32_t row = first_row_ + index / 8 * 8 + thread_row();
      const uint32_t output = blockIdx.x * kWideOutputs + thread_run() * 4 + index % 8 / 4 * 16 + index % 4;
      if (row < job_.rows && output < products_.outputs) {
        job_.output[size_t{row} * job_.output_stride + output] =
            Decoder::finish(job_.tables, output, totals_[index / 8][index % 8]);
      }
    }
  }

  const Products<Decoder>& products_;
  const ProductJob job_;
  WideShared& shared_;
  const uint32_t first_row_;
  const uint32_t decoded_output_;
  Decoder decoder_;
  Group<Decoder::kChunks> loaded_ = {};
  uint32_t input_rows_[kFetchedRows] = {};
  float totals_[kThreadRows][8] = {};
};

// Block (x, y, z) has some outputs, some rows and a job.
template <typename Decoder>
__global__ void __launch_bounds__(kWideOutputs, 2) multiply_wide(const __grid_constant__ Products<Decoder> products) {
  const ProductJob job = products.jobs[blockIdx.z];
  if (blockIdx.y * kWideRows >= job.rows) return;
  const uint32_t rows = job.rows - blockIdx.y * kWideRows;
  // Every expert ends in a block that is partly full, so theirs have finer steps.
  constexpr uint32_t kStep = Decoder::kIsMxfp4 ? 2 : 4;
  if (rows <= 8 * kStep) {
    WideBlock<Decoder, kStep>(products, job).run();
  } else if (rows <= 32) {
    WideBlock<Decoder, 4>(products, job).run();
  } else if (rows <= 64 - 8 * kStep) {
    WideBlock<Decoder, 8 - kStep>(products, job).run();
  } else {
    WideBlock<Decoder, 8>(products, job).run();
  }
  // Later kernels take this one's end for the end of all before it.
  if (blockIdx.x + 1 == gridDim.x) await_earlier_kernels();
}

// For aligned operands in whole groups.
template <typename Decoder>
void launch_wide(Queue& queue, const Products<Decoder>& products, size_t jobs, size_t most_rows) {
  queue.launch(multiply_wide<Decoder>,
               {divide_up(products.outputs, kWideOutputs), divide_up(most_rows, kWideRows), jobs, kWideOutputs,
                sizeof(WideShared)},
               products);
}

}  // namespace millrace::cuda
