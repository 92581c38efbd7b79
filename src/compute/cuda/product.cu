// Chooses a shape of block for a product. All give the same bits, so the choice is free to follow speed.
#include "compute/cuda/product_kernel.cuh"
#include "compute/cuda/wide_product.cuh"

namespace millrace::cuda {
namespace {

constexpr size_t kMostNarrowRows = 24;

template <typename Decoder>
struct Launch {
  Queue& queue;
  const Products<Decoder>& products;
  size_t jobs;
  size_t rows;

  // Launches the first of the shapes that can run.
  template <typename... Shapes>
  bool first_of() const {
    return (launch_products<Decoder, Shapes>(queue, products, jobs, rows) || ...);
  }

  // The same, of those whose blocks all run at once.
  template <typename... Shapes>
  bool first_in_one_wave() const {
    const size_t multiprocessors = queue.gpu().multiProcessorCount;
    return ((jobs * divide_up(products.outputs, Shapes::kOutputs) <= Shapes::kBlocks * multiprocessors &&
             first_of<Shapes>()) ||
            ...);
  }

  // With few rows, the fastest shape is the one that just fills the GPU. The fewer the outputs, the more warps must
  // share their columns.
  bool one_row() const {
    if constexpr (Decoder::kIsMxfp4) {
      return first_in_one_wave<BlockShape<1, 2, 2, 2, 2, 4, 2>>() || first_of<BlockShape<1, 2, 4, 1, 1, 4, 2>>();
    } else {
      return first_in_one_wave<BlockShape<1, 1, 1, 14, 2, 1>, BlockShape<1, 1, 1, 8, 2, 2>,
                               BlockShape<1, 1, 1, 8, 1, 3>, BlockShape<1, 1, 2, 6, 2, 2>>() ||
             first_of<std::conditional_t<Decoder::kChunks == 4, BlockShape<1, 1, 3, 2, 3, 2>,
                                         BlockShape<1, 1, 3, 4, 2, 2>>>();
    }
  }

  bool few_rows() const {
    if constexpr (Decoder::kIsMxfp4) {
      return first_of<BlockShape<8, 1, 4, 1, 2, 4>>();
    } else {
      return first_in_one_wave<BlockShape<8, 1, 2, 4, 2, 1>>() ||
             first_of<BlockShape<8, 1, 6, 2, 2, 1>, BlockShape<8, 1, 4, 1, 3, 3>>();
    }
  }

  bool aligned() const {
    if (rows == 1 && one_row()) return true;
    if (rows <= kMostNarrowRows || products.columns % kGroupColumns != 0) return few_rows();
    launch_wide(queue, products, jobs, rows);
    return true;
  }
};

bool is_aligned(const void* start, size_t stride_bytes, size_t alignment) {
  return (reinterpret_cast<uintptr_t>(start) | stride_bytes) % alignment == 0;
}

template <typename Decoder>
void multiply_as(Queue& queue, std::span<const ListedProduct> list, Rows input, std::span<const uint32_t> input_rows) {
  const Matrix& shape = list.front().weights;
  Products<Decoder> products{input.data,
                             static_cast<uint32_t>(input.stride * sizeof(float)),
                             static_cast<uint32_t>(shape.rows),
                             static_cast<uint32_t>(shape.columns),
                             static_cast<uint32_t>(shape.row_bytes()),
                             !input_rows.empty()};
  std::vector<ProductJob> jobs;
  jobs.reserve(list.size());
  size_t most_rows = 0;
  bool aligned = is_aligned(input.data, (input.stride | input.width) * sizeof(float), kChunkBytes);
  for (const auto& [weights, first_input, output] : list) {
    require(weights.format == shape.format && weights.rows == shape.rows && weights.columns == input.width &&
                output.width == shape.rows,
            "a product's shapes agree");
    jobs.push_back({weights.values,
                    {weights.scales, weights.patches},
                    output.data,
                    static_cast<uint32_t>(output.stride),
                    static_cast<uint32_t>(output.count),
                    first_input});
    most_rows = std::max(most_rows, output.count);
    aligned = aligned && is_aligned(weights.values, weights.row_bytes(), kChunkBytes) &&
              is_aligned(weights.scales, weights.row_scale_bytes(), Decoder::kIsMxfp4 ? kUnitGroups : 1);
  }
  if (most_rows == 0) return;
  queue.fill(products.jobs, jobs);
  queue.fill(products.input_rows, input_rows);
  products.is_independent =
      list.size() == 1 && !products.gathers &&
      queue.may_run_beside_last(input.rows(list.front().first_input, most_rows), list.front().output);
  const Launch<Decoder> launch{queue, products, jobs.size(), most_rows};
  require((aligned && launch.aligned()) || launch.template first_of<BlockShape<8, 1, 2, 2, 1, 1, 1, false>>(),
          "a product's block fits");
}

}  // namespace

void multiply(Queue& queue, std::span<const ListedProduct> products, Rows input, std::span<const uint32_t> input_rows) {
  const WeightFormat format = products.front().weights.format;
  if (format == WeightFormat::kBf16) return multiply_as<Bf16Decoder>(queue, products, input, input_rows);
  if (format == WeightFormat::kPackedBf16) return multiply_as<PackedDecoder>(queue, products, input, input_rows);
  if (format == WeightFormat::kInt8) return multiply_as<Int8Decoder>(queue, products, input, input_rows);
  require(format == WeightFormat::kMxfp4, "these weights have a decoder");
  multiply_as<Mxfp4Decoder>(queue, products, input, input_rows);
}

}  // namespace millrace::cuda
