// Chooses a shape of block for a product. All give the same bits, so the choice is free to follow speed.
#include "backend/cuda/product_kernel.cuh"

namespace millrace::cuda {
namespace {

// Launches the first of the shapes that the GPU has room for.
template <typename... Shapes, typename Decoder>
void launch_first(Queue& queue, const Products<Decoder>& products, size_t jobs, size_t most_rows) {
  require((launch_products<Decoder, Shapes>(queue, products, jobs, most_rows) || ...), "a product's block fits");
}

template <typename Decoder>
void launch_aligned(Queue& queue, const Products<Decoder>& products, size_t jobs, size_t rows) {
  using Wide = BlockShape<32, 2, 4, 1, 1, 2>;
  using Few = BlockShape<8, 1, 3, 2, 2, 2>;
  if (rows == 1) {
    if constexpr (Decoder::kIsMxfp4) {
      launch_first<BlockShape<1, 4, 2, 1, 2, 8>>(queue, products, jobs, rows);
    } else {
      launch_first<BlockShape<1, 1, 1, 4, 1, 6>>(queue, products, jobs, rows);
    }
  } else if (rows <= 8) {
    launch_first<Few>(queue, products, jobs, rows);
  } else if (rows <= 128) {
    launch_first<Wide, Few>(queue, products, jobs, rows);
  } else {
    launch_first<BlockShape<64, 2, 8, 1, 1, 1>, Wide, Few>(queue, products, jobs, rows);
  }
}

bool is_aligned(const void* start, size_t stride_bytes, size_t alignment) {
  return (reinterpret_cast<uintptr_t>(start) | stride_bytes) % alignment == 0;
}

template <typename Decoder>
void multiply_as(Queue& queue, std::span<const Product> list, Rows input, std::span<const uint32_t> input_rows) {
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
  queue.fill(products.jobs, jobs);
  queue.fill(products.input_rows, input_rows);
  if (aligned) return launch_aligned(queue, products, jobs.size(), most_rows);
  launch_first<BlockShape<8, 1, 2, 2, 1, 1, false>>(queue, products, jobs.size(), most_rows);
}

}  // namespace

void multiply(Queue& queue, std::span<const Product> products, Rows input, std::span<const uint32_t> input_rows) {
  const WeightFormat format = products.front().weights.format;
  if (format == WeightFormat::kBf16) return multiply_as<Bf16Decoder>(queue, products, input, input_rows);
  if (format == WeightFormat::kPackedBf16) return multiply_as<PackedDecoder>(queue, products, input, input_rows);
  if (format == WeightFormat::kInt8) return multiply_as<Int8Decoder>(queue, products, input, input_rows);
  require(format == WeightFormat::kMxfp4, "tensor cores take these weights");
  multiply_as<Mxfp4Decoder>(queue, products, input, input_rows);
}

}  // namespace millrace::cuda
