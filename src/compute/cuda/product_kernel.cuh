#pragma once

#include "compute/cuda/product_stages.cuh"

// Products with few rows, whose limit is memory. A lane runs the chains of one group of columns for a few outputs. The
// chains' sums meet in shared memory, where one thread for each result adds them first to last.
namespace millrace::cuda {

// A block has `Rows` input rows. Its warps lie side by side over the outputs, `Tiles` x 16 each, and over the columns,
// `WarpUnits` units each in a step. `Stages` steps are on their way. Registers are rationed to fit `Blocks` at once.
template <uint32_t Rows, uint32_t Tiles, uint32_t OutputWarps, uint32_t UnitWarps, uint32_t Stages, uint32_t Blocks,
          uint32_t WarpUnits = 1, bool Aligned = true>
struct BlockShape {
  static constexpr uint32_t kRows = Rows;
  static constexpr uint32_t kTiles = Tiles;
  static constexpr uint32_t kOutputWarps = OutputWarps;
  static constexpr uint32_t kUnitWarps = UnitWarps;
  static constexpr uint32_t kWarpUnits = WarpUnits;
  static constexpr uint32_t kStepUnits = UnitWarps * WarpUnits;
  static constexpr uint32_t kStages = Stages;
  static constexpr uint32_t kBlocks = Blocks;
  static constexpr bool kAligned = Aligned;  // Every row of weights, scales and inputs allows asynchronous copies.
  static constexpr uint32_t kWarps = OutputWarps * UnitWarps;
  static constexpr uint32_t kThreads = kWarps * kWarpLanes;
  static constexpr uint32_t kWarpOutputs = 16 * Tiles;
  static constexpr uint32_t kOutputs = kWarpOutputs * OutputWarps;
  static constexpr uint32_t kStepGroups = kStepUnits * kUnitGroups;
  static constexpr uint32_t kThreadResults = (Rows * kOutputs + kThreads - 1) / kThreads;
  // A line is one unit of one input row.
  static constexpr uint32_t kLines = Rows * kStepUnits;
  static constexpr uint32_t kWarpLines = (kLines + kWarps - 1) / kWarps;
};

template <typename Decoder, typename Shape>
class ProductBlock {
 public:
  struct Shared {
    WeightStage<Decoder, Shape::kWarpOutputs> weights[Shape::kStages][Shape::kWarps][Shape::kWarpUnits];
    // All warps read these, so there is one more, to be filled while the slowest still reads.
    InputUnit inputs[Shape::kStages + 1][Shape::kLines];
    // These alternate from step to step, so one barrier a step is enough. Odd widths spread them over the banks.
    float chains[2][Shape::kRows * Shape::kOutputs][Shape::kStepGroups + 1];
    float scales[2][Decoder::kIsMxfp4 ? Shape::kOutputs : 1][Shape::kStepGroups + 1];
  };

  __device__ ProductBlock(const Products<Decoder>& products, const ProductJob& job)
      : products_(products),
        job_(job),
        warp_(held_for_warp(warp_index())),
        shared_(*static_cast<Shared*>(held_shared_memory())),
        first_row_(blockIdx.x * Shape::kRows),
        rows_(job.rows - first_row_),
        first_output_(first_output_of(output_warp())),
        steps_(divide_up(products.columns, Shape::kStepUnits * kUnitColumns)),
        weights_(job.values, job.tables.scales, first_output_, products.outputs, products.row_bytes, first_unit()) {}

  __device__ void run() {
#pragma unroll 1
    for (uint32_t step = 0; step < Shape::kStages && step < steps_; ++step) fetch_weights(step);
    start_rows();
    if (!products_.is_independent) await_earlier_kernels();
    release_next_kernel();
#pragma unroll 1
    for (uint32_t step = 0; step < Shape::kStages; ++step) {
      if (step < steps_) fetch_inputs(step);
      end_copy_group();
    }
#pragma unroll 1
    for (uint32_t step = 0, stage = 0; step < steps_; ++step, stage = stage + 1 == Shape::kStages ? 0 : stage + 1)
      run_step(step, stage);
    __syncthreads();
    add_chains(steps_ - 1);
    write();
  }

 private:
  // A tile's halves are eight outputs each.
  using Groups = Group<Decoder::kChunks>[2 * Shape::kTiles];

  // The last warps step back to whole tiles, and write again what their neighbours write.
  __device__ uint32_t first_output_of(uint32_t warp) const {
    return min(blockIdx.y * Shape::kOutputs + warp * Shape::kWarpOutputs,
               max(products_.outputs, Shape::kWarpOutputs) - Shape::kWarpOutputs);
  }
  __device__ uint32_t first_unit() const {
    return Shape::kUnitWarps == 1 ? 0 : warp_ / Shape::kOutputWarps * Shape::kWarpUnits;
  }
  __device__ uint32_t output_warp() const { return warp_ % Shape::kOutputWarps; }

  __device__ void run_step(uint32_t step, uint32_t stage) {
    await_copy_groups<Shape::kStages - 1>();
    __syncthreads();

    // Once in registers, the stage can be filled again while they are multiplied.
    Groups groups[Shape::kWarpUnits];
#pragma unroll
    for (uint32_t unit = 0; unit < Shape::kWarpUnits; ++unit) {
#pragma unroll
      for (uint32_t half = 0; half < 2 * Shape::kTiles; ++half) {
        groups[unit][half] = shared_.weights[stage][warp_][unit].group_of(
            half * 8 + lane_row(), step * Shape::kStepUnits + first_unit() + unit, products_.columns);
      }
    }
    __syncwarp();
    if (step + Shape::kStages < steps_) {
      fetch_weights(stage);
      fetch_inputs(step + Shape::kStages);
    }
    end_copy_group();
    if (step > 0) add_chains(step - 1);
#pragma unroll
    for (uint32_t index = 0; index < Shape::kWarpUnits * Shape::kTiles; ++index)
      multiply_tile(step, first_unit() + index / Shape::kTiles, index % Shape::kTiles, groups[index / Shape::kTiles]);
  }

  template <typename Visit>
  __device__ void for_each_line(Visit visit) {
#pragma unroll
    for (uint32_t index = 0; index < Shape::kWarpLines; ++index) {
      const uint32_t line = index * Shape::kWarps + warp_;
      const uint32_t row = line / Shape::kStepUnits;
      if ((Shape::kLines % Shape::kWarps == 0 || line < Shape::kLines) && (Shape::kRows == 1 || row < rows_))
        visit(index, line, row, line % Shape::kStepUnits);
    }
  }

  __device__ void start_rows() {
#pragma unroll
    for (uint32_t half = 0; half < 2 * Shape::kTiles; ++half)
      decoders_[half].start(job_.tables, min(first_output_ + half * 8 + lane_row(), products_.outputs - 1));
    for_each_line([&](uint32_t index, uint32_t, uint32_t row, uint32_t) {
      input_rows_[index] = products_.input_row(job_, first_row_ + row);
    });
  }

  __device__ void fetch_weights(uint32_t stage) {
#pragma unroll
    for (uint32_t unit = 0; unit < Shape::kWarpUnits; ++unit) weights_.fetch(shared_.weights[stage][warp_][unit], unit);
    weights_.advance(Shape::kStepUnits);
  }

  __device__ void fetch_inputs(uint32_t step) {
    InputUnit* lines = shared_.inputs[step % (Shape::kStages + 1)];
    for_each_line([&](uint32_t index, uint32_t line, uint32_t, uint32_t unit) {
      const uint32_t offset = ((step * Shape::kStepUnits + unit) * kWarpLanes + lane_index()) * kChunkBytes;
      RowCursor<Shape::kAligned, kChunkBytes>(products_.input, offset, products_.columns * 4)
          .fetch(&lines[line].groups[lane_index() / 8][lane_index() % 8], 0, input_rows_[index],
                 products_.input_stride_bytes);
    });
  }

  __device__ void multiply_tile(uint32_t step, uint32_t unit, uint32_t tile, const Groups& groups) {
    const uint32_t first_output = output_warp() * Shape::kWarpOutputs + tile * 16 + lane_row();
    const uint32_t step_group = unit * kUnitGroups + lane_group();
    GroupWeights weights[2];
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const Group<Decoder::kChunks>& group = groups[2 * tile + half];
      decoders_[2 * tile + half].decode(job_.tables, group, weights[half]);
      if constexpr (Decoder::kIsMxfp4)
        shared_.scales[step % 2][first_output + half * 8][step_group] = arithmetic::mxfp4_scale(group.scale);
    }
#pragma unroll 1
    for (uint32_t row = 0; row < Shape::kRows && (Shape::kRows == 1 || row < rows_); ++row) {
      const InputUnit& line = shared_.inputs[step % (Shape::kStages + 1)][row * Shape::kStepUnits + unit];
      float chains[2] = {};
#pragma unroll
      for (uint32_t column = 0; column < kGroupColumns; column += 4) {
        const float4 chunk = line.groups[lane_group()][column / 4];
        const float inputs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (uint32_t index = 0; index < 8; ++index)
          chains[index % 2] = fmaf(inputs[index / 2], weights[index % 2][column + index / 2], chains[index % 2]);
      }
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half)
        shared_.chains[step % 2][row * Shape::kOutputs + first_output + half * 8][step_group] = chains[half];
    }
  }

  // Calls visit(total, result) for this thread's results. They are numbered row by row.
  template <typename Visit>
  __device__ void for_each_result(Visit visit) {
#pragma unroll
    for (uint32_t index = 0; index < Shape::kThreadResults; ++index) {
      const uint32_t result = index * Shape::kThreads + threadIdx.x;
      if (result < min(rows_, Shape::kRows) * Shape::kOutputs) visit(totals_[index], result);
    }
  }

  __device__ void add_chains(uint32_t step) {
    const uint32_t groups_left = divide_up(products_.columns, kGroupColumns) - step * Shape::kStepGroups;
    for_each_result([&](float& total, uint32_t result) {
#pragma unroll
      for (uint32_t group = 0; group < Shape::kStepGroups; ++group) {
        const float chain = shared_.chains[step % 2][result][group];
        if constexpr (Decoder::kIsMxfp4) {
          const float scale = shared_.scales[step % 2][result % Shape::kOutputs][group];
          if (group < groups_left) total = fmaf(chain, scale, total);
        } else {
          total += chain;
        }
      }
    });
  }

  __device__ void write() {
    for_each_result([&](float total, uint32_t result) {
      const uint32_t output =
          first_output_of(result % Shape::kOutputs / Shape::kWarpOutputs) + result % Shape::kWarpOutputs;
      if (output >= products_.outputs) return;
      job_.output[size_t{first_row_ + result / Shape::kOutputs} * job_.output_stride + output] =
          Decoder::finish(job_.tables, output, total);
    });
  }

  const Products<Decoder>& products_;
  const ProductJob job_;
  const uint32_t warp_;
  Shared& shared_;
  const uint32_t first_row_;
  const uint32_t rows_;  // From first_row_ to the job's end.
  const uint32_t first_output_;
  const uint32_t steps_;
  WeightFetcher<Decoder, Shape::kWarpOutputs, Shape::kAligned> weights_;
  uint32_t input_rows_[Shape::kWarpLines] = {};
  Decoder decoders_[2 * Shape::kTiles];
  float totals_[Shape::kThreadResults] = {};
};

// Block (x, y, z) has some rows, some outputs and a job. Neighbours in x share their weights in the cache.
template <typename Decoder, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    multiply_blocks(const __grid_constant__ Products<Decoder> products) {
  const ProductJob job = products.jobs[blockIdx.z];
  if (blockIdx.x * Shape::kRows >= job.rows) return;
  ProductBlock<Decoder, Shape>(products, job).run();
  // Later kernels take this one's end for the end of all before it.
  if (blockIdx.y + 1 == gridDim.y) await_earlier_kernels();
}

// False if the GPU has too little shared memory for this shape, or the weights too few rows.
template <typename Decoder, typename Shape>
bool launch_products(Queue& queue, const Products<Decoder>& products, size_t jobs, size_t most_rows) {
  constexpr size_t kSharedBytes = sizeof(typename ProductBlock<Decoder, Shape>::Shared);
  if (kSharedBytes > queue.gpu().sharedMemPerBlockOptin || (Shape::kAligned && products.outputs < Shape::kWarpOutputs))
    return false;
  queue.launch(multiply_blocks<Decoder, Shape>,
               {divide_up(most_rows, Shape::kRows), divide_up(products.outputs, Shape::kOutputs), jobs, Shape::kThreads,
                kSharedBytes},
               products);
  return true;
}

}  // namespace millrace::cuda
