#include "backend/cuda/plain_tile.cuh"

namespace millrace::cuda {
namespace {

__device__ float widen(float weight) { return weight; }
__device__ float widen(uint16_t bf16) { return __uint_as_float(uint32_t{bf16} << 16); }

template <typename Tile, typename Weight, bool kTransposes>
__global__ void __launch_bounds__(Tile::kThreads) multiply_heads(const __grid_constant__ HeadProducts products) {
  begin_kernel();
  const size_t first_row = size_t{blockIdx.x} * Tile::kRows;
  const size_t first_output = size_t{blockIdx.y} * Tile::kColumns;
  const size_t stride = products.weights.columns;
  const Weight* weights = reinterpret_cast<const Weight*>(products.weights.values) +
                          blockIdx.z * products.weight_step_rows * stride + first_output * (kTransposes ? 1 : stride);
  const float* input = row_of(products.input, first_row) + blockIdx.z * products.input_step_floats;
  float* output = row_of(products.output, first_row) + blockIdx.z * products.output_step_floats + first_output;
  const auto rows = static_cast<uint32_t>(products.output.count - first_row);
  const auto outputs = static_cast<uint32_t>(products.output.width - first_output);

  Tile tile;
  tile.template accumulate<!kTransposes>(
      *reinterpret_cast<typename Tile::Shared*>(shared_memory()), rows, outputs, products.input.width,
      [&](uint32_t row, uint32_t k) { return input[row * products.input.stride + k]; },
      [&](uint32_t k, uint32_t column) {
        return widen(weights[kTransposes ? k * stride + column : column * stride + k]);
      });
#pragma unroll
  for (uint32_t down = 0; down < Tile::kRows / Tile::kWarps; ++down) {
#pragma unroll
    for (uint32_t across = 0; across < Tile::kLaneColumns; ++across) {
      if (Tile::row(down) < rows && Tile::column(across) < outputs)
        output[Tile::row(down) * products.output.stride + Tile::column(across)] = tile.sums[down][across];
    }
  }
}

template <typename Tile, typename Weight>
void launch(Queue& queue, const HeadProducts& products) {
  require(reinterpret_cast<uintptr_t>(products.weights.values) % sizeof(Weight) == 0, "plain weights are aligned");
  queue.launch(products.transposes ? multiply_heads<Tile, Weight, true> : multiply_heads<Tile, Weight, false>,
               {divide_up(products.output.count, Tile::kRows), divide_up(products.output.width, Tile::kColumns),
                products.heads, Tile::kThreads, sizeof(typename Tile::Shared)},
               products);
}

}  // namespace

void multiply_plainly(Queue& queue, const HeadProducts& products) {
  if (products.weights.format == WeightFormat::kF32) return launch<PlainTile<1>, float>(queue, products);
  require(products.weights.format == WeightFormat::kBf16, "plain weights are F32 or BF16");
  if (products.output.count <= PlainTile<1>::kRows) return launch<PlainTile<1>, uint16_t>(queue, products);
  launch<PlainTile<4>, uint16_t>(queue, products);
}

}  // namespace millrace::cuda
