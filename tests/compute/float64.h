#pragma once

#include "compute/operands.h"
#include "operands.h"

// The model's formulas as plain float64 loops that share no code with any backend. NaN passes through them all.
namespace millrace::float64 {

// A true value, and how far a float32 result may lie from it.
struct Value {
  double exact = 0;
  double slack = 0;
};
using Expected = std::vector<std::vector<Value>>;

testing::AssertionResult matches(const Table& actual, const Expected& expected);

Expected multiply(const HostMatrix& weights, const Table& input);
Expected rms_norm(const Table& input, const Floats& weight, double epsilon);
Expected mix_residuals(const std::vector<Table>& sources, const Floats& query, double epsilon);
Expected activate_glu(const Table& gate, const Table& up, GluCaps caps);
enum class Gelu : uint8_t { kByTanh, kByErf };
Expected activate_gelu(const Table& values, Gelu kind);
Expected apply_sigmoid_gate(const Table& logits, const Table& values);
Expected rotate(const Table& turns, const Table& values, size_t head_width);
Expected sum_rows(const Table& input, const std::vector<WeightedRow>& terms, size_t terms_per_row);

struct Expert {
  HostMatrix gate;
  HostMatrix up;
  HostMatrix down;
};
Expected run_expert(const Expert& expert, const Table& input, GluCaps caps);

// Each row is [expert, share] for each of its choices.
Expected route(const Table& logits, const Floats& bias, size_t experts_per_row, double scaling_factor);

struct Kda {
  KdaWeights sizes;  // Its pointers are unset.
  Floats conv;
  Floats decay_bias;
  Floats decay_rate;
};
// One sequence from its start.
Expected run_kda(const Kda& kda, const Table& input);

struct Attention {
  AttentionWeights sizes;  // Its expansion is unset.
  HostMatrix expansion;
};
// Row r sees the first positions[r] entries. Keys and values are expanded in full.
Expected attend(const Attention& attention, const Table& queries, const Table& entries,
                const std::vector<size_t>& positions);

Expected attend_plainly(const Table& queries, const Table& keys, const Table& values, size_t head_width);
// Every row scores all the keys.
Expected score_positions(const Table& queries, const Table& head_weights, const Table& keys);

}  // namespace millrace::float64
