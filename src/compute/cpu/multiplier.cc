#include "compute/cpu/multiplier.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace millrace {
namespace {

// Bounds the packed copy of the inputs, however long the prompt.
constexpr size_t kRoundPackedFloats = 32 * kMiB / sizeof(float);
// Every instruction set's tile of rows divides this.
constexpr size_t kRowMultiple = 6;
constexpr size_t kPackTaskFloats = 32768;

}  // namespace

void Multiplier::run(std::span<const Product> products) {
  blocks_.clear();
  size_t packed_count = 0;
  for (const auto& [weights, input, output] : products) {
    require(input.width == weights.columns && output.width == weights.rows && input.count == output.count,
            "a product's shapes agree");
    if (input.count == 0) continue;
    const size_t block_rows = round_up(divide_up(input.count, divide_up(input.count, kMaxBlockRows)), kRowMultiple);
    for (size_t first = 0; first < input.count; first += block_rows) {
      if (packed_count >= kRoundPackedFloats) {
        run_blocks(packed_count);
        blocks_.clear();
        packed_count = 0;
      }
      const size_t count = std::min(block_rows, input.count - first);
      blocks_.push_back({{weights, input.rows(first, count), output.rows(first, count)}, packed_count});
      packed_count += packed_floats(count, input.width);
    }
  }
  run_blocks(packed_count);
}

void Multiplier::run_blocks(size_t packed_count) {
  if (blocks_.size() == 1 && blocks_[0].product.input.count == 1) return run_one_row(blocks_[0].product, packed_count);
  packed_.reserve(packed_count * sizeof(float));
  pack_blocks();
  cut_into_panels();
  pool_.for_each(parts_.size(), [&](size_t task, size_t) {
    multiply_panel(parts_[task], packed_.as<float>() + blocks_[parts_[task].block].packed_start);
  });
}

// Each thread packs the row for itself. To share one copy, all would wait while it is taken out of their caches.
void Multiplier::run_one_row(const Product& product, size_t packed_count) {
  packed_.reserve(workers_.size() * packed_count * sizeof(float));
  cut_into_panels();
  pool_.for_each(parts_.size(), [&, round = ++round_](size_t task, size_t worker) {
    float* const packed = packed_.as<float>() + worker * packed_count;
    if (std::exchange(workers_[worker].packed_round, round) != round) kernels_.pack(product.input, packed);
    multiply_panel(parts_[task], packed);
  });
}

void Multiplier::pack_blocks() {
  parts_.clear();
  for (uint32_t block = 0; block < blocks_.size(); ++block) {
    const Rows input = blocks_[block].product.input;
    const size_t columns = round_up(kPackTaskFloats / input.count, kSlabColumns);
    for (uint32_t first = 0; first < input.width; first += parts_.back().count)
      parts_.push_back({block, first, static_cast<uint32_t>(std::min(columns, input.width - first))});
  }
  pool_.for_each(parts_.size(), [&](size_t task, size_t) {
    const Part& part = parts_[task];
    const auto& [product, packed_start] = blocks_[part.block];
    kernels_.pack(product.input.columns(part.first, part.count),
                  packed_.as<float>() + packed_start + part.first * product.input.count);
  });
}

// Wide panels stream best. They narrow towards the round's end, so that the threads finish together.
void Multiplier::cut_into_panels() {
  size_t outputs_left = 0;
  for (const Block& block : blocks_) outputs_left += block.product.weights.rows;
  parts_.clear();
  for (uint32_t block = 0; block < blocks_.size(); ++block) {
    const size_t outputs = blocks_[block].product.weights.rows;
    const size_t multiple =
        blocks_[block].product.input.count <= kMaxDirectRows ? kernels_.direct_outputs : kernels_.strip_outputs;
    for (uint32_t first = 0; first < outputs; first += parts_.back().count) {
      const size_t share = round_down(outputs_left / (2 * pool_.size()), multiple);
      const size_t count = std::min(std::clamp(share, multiple, kMaxPanelOutputs), outputs - first);
      parts_.push_back({block, first, static_cast<uint32_t>(count)});
      outputs_left -= count;
    }
  }
}

void Multiplier::multiply_panel(const Part& panel, const float* packed) const {
  const Product& product = blocks_[panel.block].product;
  kernels_.multiply(product.weights.row_range(panel.first, panel.count), packed,
                    product.output.columns(panel.first, panel.count));
}

}  // namespace millrace
