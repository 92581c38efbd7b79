#include "backend/cpu/multiplier.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {
namespace {

// Bounds the packed copy of the inputs, however long the prompt.
constexpr size_t kRoundPackedFloats = 32 * kMiB / sizeof(float);
// Every instruction set's tile divides this.
constexpr size_t kRowMultiple = 6;
constexpr size_t kMinPanelOutputs = 12;
// With fewer tasks than this for each thread, the last ones leave threads idle for a noticeable share of the round.
constexpr size_t kTasksPerThread = 6;

}  // namespace

void Multiplier::run(std::span<const Product> products) {
  std::vector<Block> blocks;
  size_t packed_count = 0;
  for (const auto& [weights, input, output] : products) {
    require(input.width == weights.columns && output.width == weights.rows && input.count == output.count,
            "a product's shapes agree");
    if (input.count == 0) continue;
    const size_t block_rows = round_up(divide_up(input.count, divide_up(input.count, kMaxBlockRows)), kRowMultiple);
    for (size_t first = 0; first < input.count; first += block_rows) {
      if (packed_count >= kRoundPackedFloats) {
        run_blocks(blocks, packed_count);
        blocks.clear();
        packed_count = 0;
      }
      const size_t count = std::min(block_rows, input.count - first);
      blocks.push_back({{weights, input.rows(first, count), output.rows(first, count)}, packed_count});
      packed_count += packed_floats(count, input.width);
    }
  }
  run_blocks(blocks, packed_count);
}

void Multiplier::run_blocks(std::span<const Block> blocks, size_t packed_count) {
  packed_.reserve(packed_count * sizeof(float));
  auto* const packed = packed_.as<float>();
  pool_.for_each(blocks.size(), [&](size_t index, size_t) {
    const Block& block = blocks[index];
    kernels_.pack(block.product.weights.format, block.product.input, packed + block.packed_offset);
  });

  size_t outputs = 0;
  for (const Block& block : blocks) outputs += block.product.weights.rows;
  size_t panel_outputs = kMaxPanelOutputs;
  while (panel_outputs > kMinPanelOutputs && outputs < panel_outputs * kTasksPerThread * pool_.size())
    panel_outputs /= 2;

  std::vector<size_t> first_tasks = {0};
  for (const Block& block : blocks) {
    first_tasks.push_back(first_tasks.back() + divide_up(block.product.weights.rows, panel_outputs));
  }
  pool_.for_each(first_tasks.back(), [&](size_t task, size_t) {
    const auto index =
        static_cast<size_t>(std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - first_tasks.begin() - 1);
    const Product& product = blocks[index].product;
    const size_t first = (task - first_tasks[index]) * panel_outputs;
    const size_t count = std::min(panel_outputs, product.weights.rows - first);
    kernels_.multiply(product.weights.row_range(first, count), packed + blocks[index].packed_offset,
                      product.output.columns(first, count));
  });
}

}  // namespace millrace
