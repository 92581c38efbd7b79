#pragma once

#include "compute/cuda/product_stages.cuh"

// Products on tensor cores with float32 inputs. Every shape of block gives an output the same bits: each of an input's
// three terms is summed over a unit on the tensor cores, a unit's sum is high + (middle + low), and the units' sums are
// added first to last in ordinary float32, since the tensor cores' own additions truncate.
namespace millrace::cuda {

struct ProductJob {
  const std::byte* values;
  WeightTables tables;
  float* output;
  uint32_t output_stride;
  uint32_t rows;
  uint32_t first_input;
};

template <typename Decoder>
struct Products {
  const float* input;
  uint32_t input_stride_bytes;
  uint32_t outputs;
  uint32_t columns;
  uint32_t row_bytes;
  bool gathers;
  // Of the products just before it, which release it only once all before them has ended. So it need not wait.
  bool is_independent;
  // Only experts come in groups, and parameters make a launch slower.
  List<ProductJob, Decoder::kIsMxfp4 ? 32 : 1> jobs;
  List<uint32_t, Decoder::kIsMxfp4 ? 64 : 1> input_rows;
};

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
  static constexpr uint32_t kRowTiles = (Rows + 7) / 8;
  // A line is one unit of one input row.
  static constexpr uint32_t kLines = Rows * kStepUnits;
  static constexpr uint32_t kWarpLines = (kLines + kWarps - 1) / kWarps;
};

template <typename Decoder, typename Shape>
class ProductBlock {
 public:
  struct alignas(16) TileSums {
    float at[4];
  };

  struct Shared {
    WeightStage<Decoder, Shape::kWarpOutputs> weights[Shape::kStages][Shape::kWarps][Shape::kWarpUnits];
    float4 inputs[Shape::kStages][Shape::kLines][kWarpLanes];
    // These alternate from step to step, so one barrier a step is enough.
    Terms<Shape::kRows> terms[2][Shape::kStepUnits];
    // What the warps of later units hand to those of the first.
    TileSums handed[2][std::max(1U, (Shape::kStepUnits - Shape::kWarpUnits) * Shape::kOutputWarps * Shape::kTiles *
                                        Shape::kRowTiles)][kWarpLanes];
  };

  __device__ ProductBlock(const Products<Decoder>& products, const ProductJob& job)
      : products_(products),
        job_(job),
        warp_(held_for_warp(warp_index())),
        shared_(*static_cast<Shared*>(held_shared_memory())),
        first_row_(blockIdx.x * Shape::kRows),
        rows_(job.rows - first_row_),
        // The last warps step back to whole tiles, and write again what their neighbours write.
        first_output_(min(blockIdx.y * Shape::kOutputs + output_warp() * Shape::kWarpOutputs,
                          max(products.outputs, Shape::kWarpOutputs) - Shape::kWarpOutputs)),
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
      if (step < steps_) fetch_inputs(step, step);
      end_copy_group();
    }
#pragma unroll 1
    for (uint32_t step = 0, stage = 0; step < steps_; ++step, stage = stage + 1 == Shape::kStages ? 0 : stage + 1)
      run_step(step, stage);
    __syncthreads();
    add_handed(steps_ - 1);
    if (first_unit() == 0) write();
  }

 private:
  // This many tiles are decoded at a time, and share each read of the inputs. A tile's halves are eight outputs each.
  static constexpr uint32_t kHeldTiles = Shape::kTiles % 2 == 0 ? 2 : 1;
  using Groups = Group<Decoder::kChunks>[2 * Shape::kTiles];
  using Pairs = uint32_t[2 * kHeldTiles][kGroupPairs];

  __device__ uint32_t first_unit() const {
    return Shape::kUnitWarps == 1 ? 0 : warp_ / Shape::kOutputWarps * Shape::kWarpUnits;
  }
  __device__ uint32_t output_warp() const { return warp_ % Shape::kOutputWarps; }

  __device__ void run_step(uint32_t step, uint32_t stage) {
    await_copy_groups<Shape::kStages - 1>();
    __syncwarp();
    for_each_line([&](uint32_t, uint32_t line, uint32_t row, uint32_t unit) {
      shared_.terms[step % 2][unit].template split<Decoder::kIsMxfp4>(row, shared_.inputs[stage][line]);
    });
    __syncthreads();
    if (step > 0) add_handed(step - 1);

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
      fetch_inputs(step + Shape::kStages, stage);
    }
    end_copy_group();
#pragma unroll
    for (uint32_t unit = 0; unit < Shape::kWarpUnits; ++unit)
      decode_and_multiply(step, first_unit() + unit, groups[unit]);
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
      const uint32_t place = job_.first_input + first_row_ + row;
      input_rows_[index] = products_.gathers ? products_.input_rows[place] : place;
    });
  }

  __device__ void fetch_weights(uint32_t stage) {
#pragma unroll
    for (uint32_t unit = 0; unit < Shape::kWarpUnits; ++unit) weights_.fetch(shared_.weights[stage][warp_][unit], unit);
    weights_.advance(Shape::kStepUnits);
  }

  __device__ void fetch_inputs(uint32_t step, uint32_t stage) {
    for_each_line([&](uint32_t index, uint32_t line, uint32_t, uint32_t unit) {
      const uint32_t offset = ((step * Shape::kStepUnits + unit) * kWarpLanes + lane_index()) * kChunkBytes;
      RowCursor<Shape::kAligned, kChunkBytes>(products_.input, offset, products_.columns * 4)
          .fetch(&shared_.inputs[stage][line][lane_index()], 0, input_rows_[index], products_.input_stride_bytes);
    });
  }

  __device__ void decode_and_multiply(uint32_t step, uint32_t unit, const Groups& groups) {
#pragma unroll
    for (uint32_t first_tile = 0; first_tile < Shape::kTiles; first_tile += kHeldTiles) {
      Pairs pairs;
#pragma unroll
      for (uint32_t half = 0; half < 2 * kHeldTiles; ++half)
        decoders_[2 * first_tile + half].decode(job_.tables, groups[2 * first_tile + half], pairs[half]);
      if constexpr (Decoder::kIsMxfp4) Decoder::finish_large_scales(&groups[2 * first_tile], pairs);
#pragma unroll
      for (uint32_t row_tile = 0; row_tile < Shape::kRowTiles; ++row_tile) {
        if (row_tile == 0 || row_tile * 8 < rows_) multiply(step, unit, row_tile, first_tile, pairs);
      }
    }
  }

  // A single row's terms take three columns of one tile, where more rows need a tile for each term.
  __device__ void multiply(uint32_t step, uint32_t unit, uint32_t row_tile, uint32_t first_tile, const Pairs& pairs) {
    constexpr uint32_t kTermTiles = Shape::kRows == 1 ? 1 : kTerms;
    Terms<Shape::kRows>& terms = shared_.terms[step % 2][unit];
    float sums[kHeldTiles][kTermTiles][4] = {};
#pragma unroll
    for (uint32_t chunk = 0; chunk < 4; ++chunk) {
      uint4 inputs[kTermTiles];
#pragma unroll
      for (uint32_t term = 0; term < kTermTiles; ++term) {
        inputs[term] = Shape::kRows == 1 ? terms.chunk_of(min(lane_row(), kTerms - 1), 0, chunk)
                                         : terms.chunk_of(term, row_tile * 8 + lane_row(), chunk);
      }
#pragma unroll
      for (uint32_t index = 0; index < 2 * kTermTiles * kHeldTiles; ++index) {
        const uint32_t tile = index % kHeldTiles;
        const uint32_t term = index / kHeldTiles % kTermTiles;
        const bool is_second = index >= kTermTiles * kHeldTiles;
        const uint32_t pair = 4 * chunk + (is_second ? 2 : 0);
        multiply_tiles(sums[tile][term], {pairs[2 * tile][pair], pairs[2 * tile][pair + 1]},
                       {pairs[2 * tile + 1][pair], pairs[2 * tile + 1][pair + 1]},
                       is_second ? uint2{inputs[term].z, inputs[term].w} : uint2{inputs[term].x, inputs[term].y});
      }
    }
#pragma unroll
    for (uint32_t tile = 0; tile < kHeldTiles; ++tile) {
      TileSums joined = {};
#pragma unroll
      for (uint32_t cell = 0; cell < 4; cell += kCellStep) {
        if constexpr (Shape::kRows == 1) {
          const float low = __shfl_xor_sync(kAllLanes, sums[tile][0][cell], 1);
          joined.at[cell] = sums[tile][0][cell] + (sums[tile][0][cell + 1] + low);
        } else {
          joined.at[cell] = sums[tile][0][cell] + (sums[tile][1][cell] + sums[tile][2][cell]);
        }
      }
      if (first_unit() == 0) {
        add(joined, row_tile, first_tile + tile);
      } else {
        handed(step, unit, row_tile, first_tile + tile) = joined;
      }
    }
  }

  __device__ TileSums& handed(uint32_t step, uint32_t unit, uint32_t row_tile, uint32_t tile) {
    const uint32_t warp = (unit - Shape::kWarpUnits) * Shape::kOutputWarps + output_warp();
    return shared_.handed[step % 2][(warp * Shape::kRowTiles + row_tile) * Shape::kTiles + tile][lane_index()];
  }

  __device__ void add(const TileSums unit, uint32_t row_tile, uint32_t tile) {
#pragma unroll
    for (uint32_t cell = 0; cell < 4; cell += kCellStep) totals_[row_tile][tile].at[cell] += unit.at[cell];
  }

  __device__ void add_handed(uint32_t step) {
    if (first_unit() != 0) return;
#pragma unroll
    for (uint32_t unit = Shape::kWarpUnits; unit < Shape::kStepUnits; ++unit) {
#pragma unroll
      for (uint32_t index = 0; index < Shape::kRowTiles * Shape::kTiles; ++index) {
        const uint32_t row_tile = index / Shape::kTiles;
        add(handed(step, unit, row_tile, index % Shape::kTiles), row_tile, index % Shape::kTiles);
      }
    }
  }

  __device__ void write() {
#pragma unroll
    for (uint32_t index = 0; index < Shape::kRowTiles * Shape::kTiles * 4; index += kCellStep) {
      const uint32_t cell = index % 4;
      const uint32_t tile = index / 4 % Shape::kTiles;
      const uint32_t row_tile = index / 4 / Shape::kTiles;
      const uint32_t row = row_tile * 8 + lane_group() * 2 + cell % 2;
      const uint32_t output = first_output_ + tile * 16 + cell / 2 * 8 + lane_row();
      if (row >= min(rows_, Shape::kRows) || output >= products_.outputs) continue;
      job_.output[size_t{first_row_ + row} * job_.output_stride + output] =
          Decoder::finish(job_.tables, output, totals_[row_tile][tile].at[cell]);
    }
  }

  // A tile's odd cells belong to odd rows.
  static constexpr uint32_t kCellStep = Shape::kRows == 1 ? 2 : 1;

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
  TileSums totals_[Shape::kRowTiles][Shape::kTiles] = {};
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
