#pragma once

#include <span>
#include <vector>

#include "base/units.h"
#include "compute/arithmetic.h"
#include "compute/operands.h"

namespace millrace {

// Products decode this many columns at a time, which is one chain of their sums.
inline constexpr size_t kGroupColumns = arithmetic::kChainTerms;
// A product's input is packed in slabs of this many columns, of which each has all the rows.
inline constexpr size_t kSlabColumns = 64;
// The most input rows and weight rows of one call of Kernels::multiply.
inline constexpr size_t kMaxBlockRows = 132;
inline constexpr size_t kMaxPanelOutputs = 128;
// With up to this many input rows, memory is the limit, and weights are multiplied as soon as they are decoded.
inline constexpr size_t kMaxDirectRows = 8;

constexpr size_t packed_floats(size_t rows, size_t columns) { return rows * round_up(columns, kSlabColumns); }
// Where a group of the first row begins in a packed input. Each further row's is kSlabColumns later.
constexpr size_t packed_offset(size_t rows, size_t group) {
  return round_down(group * kGroupColumns, kSlabColumns) * rows + group * kGroupColumns % kSlabColumns;
}

// Floats of scratch that Kernels::run_kda_head needs.
constexpr size_t kda_scratch_floats(size_t head_width) { return head_width * (head_width + 4); }

// Kernels::strip_outputs queries of one head, and what they have attended to so far. Each row has a value of each
// query.
struct QueryStrip {
  float score_scale = 0;
  float* queries = nullptr;  // A row for each of the head's columns.
  float* sums = nullptr;     // The same, weighted by exp(score - maximum), and then the totals of the weights.
  float* maxima = nullptr;
};

// The single-threaded inner loops, compiled once for each instruction set.
struct Kernels {
  const char* instruction_set;

  // Panels of a multiple of these many weight rows waste no work: for up to kMaxDirectRows input rows, and for more.
  size_t direct_outputs;
  size_t strip_outputs;

  // Whole slabs may be packed apart, each at `rows` times its first column.
  void (*pack)(Rows input, float* packed);
  // output = input . weights^T, for a packed input of output.count rows.
  void (*multiply)(const Matrix& weights, const float* packed, Rows output);
  // output = input . weights, over the first output.width columns. F32 and BF16 weights only.
  void (*multiply_transposed)(const Matrix& weights, Rows input, Rows output);

  // Passes over NaN.
  float (*maximum)(const float* values, size_t count);
  float (*dot)(const float* left, const float* right, size_t count);
  // to += factor * from
  void (*add_scaled)(const float* from, float factor, float* to, size_t count);
  void (*scale)(float factor, float* values, size_t count);
  void (*rms_norm)(const float* input, const float* weight, float epsilon, float* output, size_t count);
  // values = exp(values - offset). Returns their sum.
  float (*exponentiate)(float* values, float offset, size_t count);
  void (*activate_glu)(float* gate, const float* up, GluCaps caps, size_t count);
  void (*activate_gelu)(float* values, const arithmetic::GeluSeries& series, size_t count);
  void (*rectify)(float* values, size_t count);
  void (*apply_sigmoid_gate)(const float* logits, float* values, size_t count);

  // `scratch` holds the strip's sums and a row for each position of a page.
  void (*attend_to_page)(const QueryStrip& strip, Rows keys, Rows values, bool is_first, float* scratch);
  void (*run_kda_head)(const KdaWeights& weights, size_t head, Rows input, const KdaSequence& sequence, Rows output,
                       float* scratch);

  // Multiply-adds in registers alone, to measure the arithmetic ceiling. Returns the operations done.
  double (*saturate_arithmetic)(size_t iterations);
  // Only reads, as several sequential streams, to measure the memory ceiling.
  void (*saturate_memory)(const float* values, size_t count, size_t streams);
};

// The kernels that this machine can run, fastest first. Never empty.
std::span<const Kernels> supported_kernels();

}  // namespace millrace
