#pragma once

#include "compute/cuda/queue.h"

// Each of these queues kernels. Those with a namesake in Backend do what it says.
namespace millrace::cuda {

// rows.cu
void copy_bytes(Queue& queue, const std::byte* from, std::byte* to, size_t size_bytes);
void copy(Queue& queue, Rows from, Rows to);
void add(Queue& queue, Rows from, Rows to);
void rms_norm(Queue& queue, Rows input, const float* weight, float epsilon, Rows output);
void mix_residuals(Queue& queue, std::span<const Rows> sources, const float* query, float epsilon, Rows output);
void activate_glu(Queue& queue, Rows gate, Rows up, GluCaps caps);
void activate_gelu(Queue& queue, Rows values, const arithmetic::GeluSeries& series);
void apply_sigmoid_gate(Queue& queue, Rows logits, Rows values);
void rotate(Queue& queue, Rows turns, Rows values, size_t head_width);
void sum_rows(Queue& queue, Rows input, std::span<const WeightedRow> terms, Rows output);

// product.cu
// The weights have one shape and one format, which is not F32.
void multiply(Queue& queue, std::span<const ListedProduct> products, Rows input, std::span<const uint32_t> input_rows);

// plain_product.cu: float32 arithmetic on F32 or BF16 weights, for each of some heads.
struct HeadProducts {
  Matrix weights;  // The first head's, as are the rows.
  Rows input;
  Rows output;
  bool transposes = false;  // output = input . weights
  size_t heads = 1;
  // From one head to the next.
  size_t weight_step_rows = 0;
  size_t input_step_floats = 0;
  size_t output_step_floats = 0;
};
void multiply_plainly(Queue& queue, const HeadProducts& products);

// kda.cu, attention.cu, routing.cu
void run_kda(Queue& queue, const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output);
void attend(Queue& queue, const AttentionWeights& weights, Rows queries, const AttentionRound& lists, Rows output);
void attend_plainly(Queue& queue, const PlainAttention& attention, Rows output);
// `routes` is mapped memory of the host, so the read-back is a wait and no copy.
void route(Queue& queue, const RouterWeights& weights, Rows logits, Route* routes);

// selection.cu
void score_positions(Queue& queue, const IndexQueries& index, const AttentionRound& round, Rows scores);
void gather_best(Queue& queue, Rows scores, const AttentionRound& round, size_t entry_width, Rows chosen);

// trials.cu
// Of the code that the current GPU runs: 90 for sm_90.
int compiled_capability();
void read_memory(Queue& queue, const Buffer& memory);
// Keeps every core busy with float32 multiply-adds. Returns their operations.
double spin_arithmetic(Queue& queue);

}  // namespace millrace::cuda
