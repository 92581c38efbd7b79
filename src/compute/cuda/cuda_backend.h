#pragma once

#include "compute/cuda/cuda_link.h"
#include "compute/cuda/kernels.h"

namespace millrace::cuda {

class CudaBackend final : public GpuBackend {
 public:
  CudaBackend(int ordinal, const Cancellation& cancellation)
      : ordinal_(ordinal), queue_(ordinal, cancellation), link_(queue_, heap_), clearing_(make_stream()) {}

  std::string description() const override;
  Link* link() override { return &link_; }
  Queue& queue() { return queue_; }

  std::unique_ptr<Buffer> allocate(size_t size_bytes) override;
  void upload(std::span<const std::byte> host, void* destination) override;
  void download(const void* source, std::span<std::byte> host) override;
  void finish() override { queue_.finish(); }

  void copy(Rows from, Rows to) override { cuda::copy(queue_, from, to); }
  void add(Rows from, Rows to) override { cuda::add(queue_, from, to); }
  void multiply(const Matrix& weights, Rows input, Rows output) override;
  void rms_norm(Rows input, const float* weight, float epsilon, Rows output) override {
    cuda::rms_norm(queue_, input, weight, epsilon, output);
  }
  void mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) override {
    cuda::mix_residuals(queue_, sources, query, epsilon, output);
  }
  void activate_glu(Rows gate, Rows up, GluCaps caps) override { cuda::activate_glu(queue_, gate, up, caps); }
  void activate_gelu(Rows values, const arithmetic::GeluSeries& series) override {
    cuda::activate_gelu(queue_, values, series);
  }
  void apply_sigmoid_gate(Rows logits, Rows values) override { cuda::apply_sigmoid_gate(queue_, logits, values); }
  void rotate(Rows turns, Rows values, size_t head_width) override { cuda::rotate(queue_, turns, values, head_width); }
  void run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) override {
    cuda::run_kda(queue_, weights, input, sequences, output);
  }
  void attend_plainly(const PlainAttention& attention, Rows output) override {
    cuda::attend_plainly(queue_, attention, output);
  }
  void sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) override {
    cuda::sum_rows(queue_, input, terms, output);
  }

 private:
  float* scratch(size_t floats) override { return queue_.scratch(floats); }
  void multiply_listed(std::span<const ListedProduct> products, Rows input,
                       std::span<const uint32_t> input_rows) override {
    cuda::multiply(queue_, products, input, input_rows);
  }
  void attend_round(const AttentionWeights& weights, Rows queries, const AttentionRound& round, Rows output) override {
    cuda::attend(queue_, weights, queries, round, output);
  }
  void score_round(const IndexQueries& index, const AttentionRound& round, Rows scores) override {
    cuda::score_positions(queue_, index, round, scores);
  }
  void gather_round(Rows scores, const AttentionRound& round, size_t entry_width, Rows chosen) override {
    cuda::gather_best(queue_, scores, round, entry_width, chosen);
  }
  const Route* queue_routes(const RouterWeights& weights, Rows logits) override;
  void copy_and_wait(const void* from, void* to, size_t size_bytes);
  void wait_for_all_streams() const;

  int ordinal_;
  GpuHeap heap_{[](uint64_t size_bytes) { return std::make_unique<DeviceMemory>(size_bytes); },
                [this] { wait_for_all_streams(); }};
  Queue queue_;
  CudaLink link_;
  Stream clearing_;
};

}  // namespace millrace::cuda
