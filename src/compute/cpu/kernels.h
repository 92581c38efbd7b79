#pragma once

#include <span>
#include <vector>

#include "base/units.h"
#include "compute/operands.h"

namespace millrace {

// Products decode this many columns at a time, and packed inputs are padded to a multiple of it.
inline constexpr size_t kGroupColumns = 32;
// Part of the order of summation: changing it changes the logits' last bits.
inline constexpr size_t kSegmentColumns = 512;
// The most input rows and weight rows of one call of Kernels::multiply.
inline constexpr size_t kMaxBlockRows = 132;
inline constexpr size_t kMaxPanelOutputs = 96;

constexpr size_t packed_floats(size_t rows, size_t columns) { return rows * round_up(columns, kGroupColumns); }

// Floats of scratch that Kernels::run_kda_head needs.
constexpr size_t kda_scratch_floats(size_t head_width) { return head_width * (head_width + 5); }

// The single-threaded inner loops, compiled once for each instruction set.
struct Kernels {
  const char* instruction_set;

  // Reorders rows to meet weights of this format as they are decoded. `packed` is aligned to 64 bytes. Whole
  // segments may be packed apart, each at `rows` times its first column.
  void (*pack)(WeightFormat format, Rows input, float* packed);
  // output = input . weights^T, for a packed input of output.count rows.
  void (*multiply)(const Matrix& weights, const float* packed, Rows output);
  // output += input . weights, over the first output.width columns. F32 and BF16 weights only.
  void (*add_transposed_product)(const Matrix& weights, Rows input, Rows output);

  float (*dot)(const float* left, const float* right, size_t count);
  // to += factor * from
  void (*add_scaled)(const float* from, float factor, float* to, size_t count);
  void (*scale)(float factor, float* values, size_t count);
  void (*rms_norm)(const float* input, const float* weight, float epsilon, float* output, size_t count);
  // values = exp(values - offset). Returns their sum.
  float (*exponentiate)(float* values, float offset, size_t count);
  void (*activate_glu)(float* gate, const float* up, GluCaps caps, size_t count);
  void (*apply_sigmoid_gate)(const float* logits, float* values, size_t count);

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
