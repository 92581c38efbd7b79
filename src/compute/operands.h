// The views of memory and the operands that a backend's operations take.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace millrace {

// Views of a backend's memory. Their addresses may be a device's, so only a backend reads or writes through them.

// Float32 activations, one row for each token.
struct Rows {
  float* data = nullptr;
  size_t count = 0;
  size_t width = 0;
  size_t stride = 0;  // Floats from one row to the next.

  static Rows dense(void* address, size_t count, size_t width) {
    return {static_cast<float*>(address), count, width, width};
  }
  float* row(size_t index) const { return data + index * stride; }
  Rows rows(size_t first, size_t row_count) const { return {row(first), row_count, width, stride}; }
  Rows columns(size_t first, size_t column_count) const { return {data + first, count, column_count, stride}; }
};

enum class WeightFormat : uint8_t {
  kF32,
  kBf16,
  kMxfp4,
  kPackedBf16,  // See packed_bf16.h. Its products have the same bits as those of kBf16.
  kInt8,        // Signed bytes, with a float32 for each row that multiplies its finished sums.
};

// MXFP4 has one scale byte for this many weights.
inline constexpr size_t kMxfp4BlockColumns = 32;
inline constexpr size_t kPackedGroupColumns = 32;
inline constexpr size_t kPackedGroupBytes = 48;

// Weights: [out, in], row-major.
struct Matrix {
  WeightFormat format = WeightFormat::kBf16;
  size_t rows = 0;
  size_t columns = 0;
  const std::byte* values = nullptr;
  const std::byte* scales = nullptr;   // Not for F32 and BF16. Aligned to 4 bytes, except MXFP4's.
  const std::byte* patches = nullptr;  // Packed BF16 only. Aligned to 4 bytes.

  // A matrix that is stored in one piece: values, scales, patches.
  static Matrix over(WeightFormat format, size_t rows, size_t columns, const std::byte* bytes) {
    const Matrix shape{format, rows, columns};
    return {format, rows, columns, bytes, bytes + shape.scales_offset(), bytes + shape.patches_offset()};
  }
  static Matrix of_floats(const float* values, size_t rows, size_t columns) {
    return {WeightFormat::kF32, rows, columns, reinterpret_cast<const std::byte*>(values)};
  }
  constexpr size_t scales_offset() const {
    const size_t value_bytes = rows * row_bytes();
    return format == WeightFormat::kInt8 ? (value_bytes + 3) / 4 * 4 : value_bytes;
  }
  constexpr size_t patches_offset() const {
    return scales_offset() + (format == WeightFormat::kPackedBf16 ? rows + 1 : rows) * row_scale_bytes();
  }

  constexpr size_t row_bytes() const {
    if (format == WeightFormat::kBf16) return columns * 2;
    if (format == WeightFormat::kMxfp4) return columns / 2;
    if (format == WeightFormat::kPackedBf16) return columns / kPackedGroupColumns * kPackedGroupBytes;
    return format == WeightFormat::kInt8 ? columns : columns * 4;
  }
  constexpr size_t row_scale_bytes() const {
    if (format == WeightFormat::kMxfp4) return columns / kMxfp4BlockColumns;
    return format == WeightFormat::kPackedBf16 || format == WeightFormat::kInt8 ? 4 : 0;
  }
  constexpr Matrix row_range(size_t first, size_t count) const {
    return {format, count, columns, values + first * row_bytes(), scales + first * row_scale_bytes(), patches};
  }
};

// The operands of the backend's larger operations.

// The activation is gate_cap tanh(g / gate_cap) sigmoid(g) * up_cap tanh(u / up_cap).
struct GluCaps {
  float gate = 0;
  float up = 0;
};

struct KdaWeights {
  size_t heads = 0;
  size_t head_width = 0;
  size_t conv_taps = 0;
  float gate_lower_bound = 0;
  const float* conv = nullptr;        // [conv_taps][q, k, v]; the last tap weighs the newest row.
  const float* decay_bias = nullptr;  // [width]
  const float* decay_rate = nullptr;  // [heads]: exp(A_log)

  size_t width() const { return heads * head_width; }
  // An input row is q, k, v and the decay's logits (width() each), then one update logit for each head.
  size_t input_width() const { return 4 * width() + heads; }
  // A sequence's state: for each head, its matrix [key][value] and then the last inputs of q, of k and of v. All zero
  // at first.
  size_t state_floats() const { return width() * (head_width + 3 * (conv_taps - 1)); }
};

// One sequence's consecutive rows. Its state takes in the first `committed_rows`; the others leave no trace in it.
struct KdaSequence {
  size_t first_row = 0;
  size_t row_count = 0;
  size_t committed_rows = 0;
  float* state = nullptr;
};

// The latent cache is a list of pages, so that it grows without copying. A page is also attention's block of keys.
inline constexpr size_t kPagePositions = 128;

struct AttentionWeights {
  size_t heads = 0;
  size_t key_width = 0;
  size_t shared_key_width = 0;
  size_t value_width = 0;
  Matrix expansion;  // From a latent to each head's [key | value].

  size_t latent_width() const { return expansion.columns; }
  // A cached position is [latent | shared key].
  size_t entry_width() const { return latent_width() + shared_key_width; }
};

// What one row attends to: the first `positions` entries of these pages.
struct AttentionContext {
  std::span<float* const> pages;
  size_t positions = 0;
};

// Ordinary attention, with no mask. Each row of all three is heads of `head_width`, side by side.
struct PlainAttention {
  Rows queries;
  Rows keys;
  Rows values;
  size_t head_width = 0;

  size_t heads() const { return queries.width / head_width; }
  Rows head_of(Rows rows, size_t head) const { return rows.columns(head * head_width, head_width); }
};

// What sparse attention scores positions by. Each row has a query of `key_width` and a weight for every head.
struct IndexQueries {
  Rows queries;
  Rows head_weights;

  size_t heads() const { return head_weights.width; }
  size_t key_width() const { return queries.width / heads(); }
  IndexQueries rows(size_t first, size_t count) const {
    return {queries.rows(first, count), head_weights.rows(first, count)};
  }
};

struct RouterWeights {
  const float* choice_bias = nullptr;
  size_t experts_per_row = 0;
  float scaling_factor = 1;
};

struct Route {
  uint32_t expert = 0;
  float weight = 0;
  float score = 0;  // With the bias: what the choice went by.
};

// One routed expert and the rows that chose it.
struct ExpertWork {
  Matrix gate;
  Matrix up;
  Matrix down;
  std::span<const uint32_t> input_rows;
  Rows output;  // One row for each input row.
};

// Calls run(round) with the experts' rows, at most `most_rows` at a time.
template <typename Run>
void for_each_round(std::span<const ExpertWork> experts, size_t most_rows, Run run) {
  std::vector<ExpertWork> round;
  size_t round_rows = 0;
  for (const ExpertWork& expert : experts) {
    for (size_t first = 0; first < expert.output.count; first += most_rows) {
      const size_t count = std::min(most_rows, expert.output.count - first);
      if (round_rows + count > most_rows) {
        run(round);
        round.clear();
        round_rows = 0;
      }
      round.push_back({expert.gate, expert.up, expert.down, expert.input_rows.subspan(first, count),
                       expert.output.rows(first, count)});
      round_rows += count;
    }
  }
  if (!round.empty()) run(round);
}

struct WeightedRow {
  uint32_t row = 0;
  float weight = 0;
};

}  // namespace millrace
