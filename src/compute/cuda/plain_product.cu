#include "compute/cuda/plain_tile.cuh"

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

constexpr uint32_t kRunColumns = 64;
constexpr uint32_t kRunThreads = 128;
constexpr size_t kMostRunRows = 8;

template <bool kTransposes>
__device__ void read_run(const uint16_t* weights, size_t stride, float (&run)[kRunColumns]) {
#pragma unroll
  for (uint32_t first = 0; first < kRunColumns; first += kTransposes ? 1 : 8) {
    if constexpr (kTransposes) {
      run[first] = widen(weights[first * stride]);
    } else {
      const uint4 chunk = *reinterpret_cast<const uint4*>(weights + first);
      const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (uint32_t k = 0; k < 8; ++k) run[first + k] = widen(static_cast<uint16_t>(pairs[k / 2] >> (k % 2 * 16)));
    }
  }
}

// With few rows, a tile would spend its time waiting for each step's weights. Here a thread has one output, and reads
// a run of them at once.
template <bool kTransposes>
__global__ void __launch_bounds__(kRunThreads) multiply_runs(const __grid_constant__ HeadProducts products) {
  const size_t output = size_t{blockIdx.y} * kRunThreads + threadIdx.x;
  const size_t stride = products.weights.columns;
  const size_t depth = products.input.width;
  const size_t k_stride = kTransposes ? stride : 1;
  const uint16_t* weights = reinterpret_cast<const uint16_t*>(products.weights.values) +
                            blockIdx.z * products.weight_step_rows * stride + output * (kTransposes ? 1 : stride);
  const bool exists = output < products.output.width;
  // A line holds a run of one output's weights, or one weight for each of as many outputs.
  for (size_t k = kTransposes ? output % kRunColumns : 0; exists && k < depth; k += kRunColumns)
    prefetch_line(weights + k * k_stride);
  begin_kernel();
  if (!exists) return;

  const float* input = row_of(products.input, blockIdx.x) + blockIdx.z * products.input_step_floats;
  float sum = 0;
  for (size_t first = 0; first < depth; first += kRunColumns) {
    float run[kRunColumns];
    read_run<kTransposes>(weights + first * k_stride, stride, run);
    float chains[kRunColumns / arithmetic::kChainTerms] = {};
#pragma unroll
    for (uint32_t k = 0; k < kRunColumns; ++k) {
      float& chain = chains[k / arithmetic::kChainTerms];
      chain = fmaf(input[first + k], run[k], chain);
    }
#pragma unroll
    for (const float chain : chains) sum += chain;
  }
  row_of(products.output, blockIdx.x)[blockIdx.z * products.output_step_floats + output] = sum;
}

bool suits_runs(const HeadProducts& products) {
  return products.output.count <= kMostRunRows && products.input.width % kRunColumns == 0 &&
         (reinterpret_cast<uintptr_t>(products.weights.values) | products.weights.row_bytes()) % 16 == 0;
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
  if (!suits_runs(products)) return launch<PlainTile<4>, uint16_t>(queue, products);
  queue.launch(products.transposes ? multiply_runs<true> : multiply_runs<false>,
               {products.output.count, divide_up(products.output.width, kRunThreads), products.heads, kRunThreads},
               products);
}

}  // namespace millrace::cuda
