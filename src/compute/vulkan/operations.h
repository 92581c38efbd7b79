#pragma once

#include "compute/gpu_backend.h"
#include "compute/vulkan/queue.h"

// Each of these queues kernels. Those with a namesake in Backend do what it says.
namespace millrace::vulkan {

// rows.cc
void copy(Queue& queue, KernelRows from, KernelRows to, size_t rows);
void add(Queue& queue, Rows from, Rows to);
void activate_glu(Queue& queue, Rows gate, Rows up, GluCaps caps);
void activate_gelu(Queue& queue, Rows values, const arithmetic::GeluSeries& series);
void apply_sigmoid_gate(Queue& queue, Rows logits, Rows values);
void rotate(Queue& queue, Rows turns, Rows values, size_t head_width);
void sum_rows(Queue& queue, Rows input, std::span<const WeightedRow> terms, Rows output);
void rms_norm(Queue& queue, Rows input, const float* weight, float epsilon, Rows output);
void mix_residuals(Queue& queue, std::span<const Rows> sources, const float* query, float epsilon, Rows output);
void route(Queue& queue, const RouterWeights& weights, Rows logits, VkDeviceAddress routes);

// products.cc
struct Job {
  Matrix weights;
  Rows input;
  Rows output;
  std::span<const uint32_t> input_rows;  // Empty if the output's rows are the input's.
};
// The weights have one shape and one format, and the inputs one stride. The caller has begun a step for them.
void multiply(Queue& queue, std::span<const Job> jobs);
// output = input . weights, for F32 and BF16.
void multiply_transposed(Queue& queue, std::span<const Job> jobs);

// attention.cc
void run_kda(Queue& queue, const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output);
void attend(Queue& queue, const AttentionWeights& weights, Rows queries, const AttentionRound& round, Rows output);
void attend_plainly(Queue& queue, const PlainAttention& attention, Rows output);

// selection.cc
void score_positions(Queue& queue, const IndexQueries& index, const AttentionRound& round, Rows scores);
void gather_best(Queue& queue, Rows scores, const AttentionRound& round, size_t entry_width, Rows chosen);

}  // namespace millrace::vulkan
