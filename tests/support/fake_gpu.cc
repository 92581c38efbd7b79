#include "support/fake_gpu.h"

namespace millrace {
namespace {

using Bytes = FakeLink::Bytes;

Bytes bytes_of(const void* address, size_t size_bytes) { return {static_cast<const std::byte*>(address), size_bytes}; }
Bytes floats_at(const float* address, size_t count) { return bytes_of(address, count * sizeof(float)); }
Bytes bytes_of(Rows rows) {
  return floats_at(rows.data, rows.count == 0 ? 0 : (rows.count - 1) * rows.stride + rows.width);
}

void append(std::vector<Bytes>& operands, const Matrix& weights) {
  operands.push_back(bytes_of(weights.values, weights.rows * weights.row_bytes()));
  operands.push_back(bytes_of(weights.scales, weights.rows * weights.row_scale_bytes()));
}

void append(std::vector<Bytes>& operands, std::span<const AttentionContext> contexts, size_t entry_width) {
  for (const AttentionContext& context : contexts) {
    for (size_t first = 0; first < context.positions; first += kPagePositions) {
      operands.push_back(floats_at(context.pages[first / kPagePositions],
                                   std::min(kPagePositions, context.positions - first) * entry_width));
    }
  }
}

}  // namespace

void FakeGpu::upload(std::span<const std::byte> host, void* destination) {
  link_.queue_operation("upload", {}, {bytes_of(destination, host.size())});
  cpu_.upload(host, destination);
}

void FakeGpu::download(const void* source, std::span<std::byte> host) {
  link_.queue_operation("download", {bytes_of(source, host.size())}, {});
  cpu_.download(source, host);
  finish();
}

void FakeGpu::copy(Rows from, Rows to) {
  link_.queue_operation("copy", {bytes_of(from)}, {bytes_of(to)});
  cpu_.copy(from, to);
}

void FakeGpu::add(Rows from, Rows to) {
  link_.queue_operation("add", {bytes_of(from)}, {bytes_of(to)});
  cpu_.add(from, to);
}

void FakeGpu::multiply(const Matrix& weights, Rows input, Rows output) {
  std::vector<Bytes> read = {bytes_of(input)};
  append(read, weights);
  link_.queue_operation("multiply", read, {bytes_of(output)});
  cpu_.multiply(weights, input, output);
}

void FakeGpu::rms_norm(Rows input, const float* weight, float epsilon, Rows output) {
  link_.queue_operation("rms_norm", {bytes_of(input), floats_at(weight, input.width)}, {bytes_of(output)});
  cpu_.rms_norm(input, weight, epsilon, output);
}

void FakeGpu::mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) {
  std::vector<Bytes> read = {floats_at(query, output.width)};
  for (const Rows& source : sources) read.push_back(bytes_of(source));
  link_.queue_operation("mix_residuals", read, {bytes_of(output)});
  cpu_.mix_residuals(sources, query, epsilon, output);
}

void FakeGpu::activate_glu(Rows gate, Rows up, GluCaps caps) {
  link_.queue_operation("activate_glu", {bytes_of(up)}, {bytes_of(gate)});
  cpu_.activate_glu(gate, up, caps);
}

void FakeGpu::activate_gelu(Rows values, const arithmetic::GeluSeries& series) {
  link_.queue_operation("activate_gelu", {}, {bytes_of(values)});
  cpu_.activate_gelu(values, series);
}

void FakeGpu::apply_sigmoid_gate(Rows logits, Rows values) {
  link_.queue_operation("apply_sigmoid_gate", {bytes_of(logits)}, {bytes_of(values)});
  cpu_.apply_sigmoid_gate(logits, values);
}

void FakeGpu::rotate(Rows turns, Rows values, size_t head_width) {
  link_.queue_operation("rotate", {bytes_of(turns)}, {bytes_of(values)});
  cpu_.rotate(turns, values, head_width);
}

void FakeGpu::run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) {
  std::vector<Bytes> written = {bytes_of(output)};
  for (const KdaSequence& sequence : sequences) written.push_back(floats_at(sequence.state, weights.state_floats()));
  link_.queue_operation("run_kda",
                        {bytes_of(input), floats_at(weights.conv, weights.conv_taps * 3 * weights.width()),
                         floats_at(weights.decay_bias, weights.width()), floats_at(weights.decay_rate, weights.heads)},
                        written);
  cpu_.run_kda(weights, input, sequences, output);
}

void FakeGpu::attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
                     Rows output) {
  std::vector<Bytes> read = {bytes_of(queries)};
  append(read, weights.expansion);
  append(read, contexts, weights.entry_width());
  link_.queue_operation("attend", read, {bytes_of(output)});
  cpu_.attend(weights, queries, contexts, output);
}

void FakeGpu::attend_plainly(const PlainAttention& attention, Rows output) {
  link_.queue_operation("attend_plainly",
                        {bytes_of(attention.queries), bytes_of(attention.keys), bytes_of(attention.values)},
                        {bytes_of(output)});
  cpu_.attend_plainly(attention, output);
}

void FakeGpu::score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) {
  std::vector<Bytes> read = {bytes_of(index.queries), bytes_of(index.head_weights)};
  append(read, keys, index.key_width());
  link_.queue_operation("score_positions", read, {bytes_of(scores)});
  cpu_.score_positions(index, keys, scores);
}

void FakeGpu::gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) {
  std::vector<Bytes> read = {bytes_of(scores)};
  append(read, entries, entry_width);
  link_.queue_operation("gather_best", read, {bytes_of(chosen)});
  cpu_.gather_best(scores, entries, entry_width, chosen);
}

std::vector<Route> FakeGpu::route(const RouterWeights& weights, Rows logits) {
  link_.queue_operation("route", {bytes_of(logits), floats_at(weights.choice_bias, logits.width)}, {});
  finish();
  return cpu_.route(weights, logits);
}

void FakeGpu::run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) {
  std::vector<Bytes> read = {bytes_of(input)};
  std::vector<Bytes> written;
  for (const ExpertWork& expert : experts) {
    for (const Matrix& weights : {expert.gate, expert.up, expert.down}) append(read, weights);
    written.push_back(bytes_of(expert.output));
  }
  link_.queue_operation("run_experts", read, written);
  cpu_.run_experts(experts, input, caps);
}

void FakeGpu::sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) {
  link_.queue_operation("sum_rows", {bytes_of(input)}, {bytes_of(output)});
  cpu_.sum_rows(input, terms, output);
}

}  // namespace millrace
