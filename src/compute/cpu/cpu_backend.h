#pragma once

#include "base/host_memory.h"
#include "base/threads.h"
#include "compute/backend.h"
#include "compute/cpu/kernels.h"
#include "compute/cpu/multiplier.h"

namespace millrace {

// Runs each operation to its end before returning.
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(size_t threads, const Cancellation& cancellation = Cancellation::never(),
                      const Kernels& kernels = supported_kernels().front());

  std::string description() const override;
  void help_with(const std::shared_ptr<PostedJobs>& jobs) override;

  std::unique_ptr<Buffer> allocate(size_t size_bytes) override;
  void upload(std::span<const std::byte> host, void* destination) override;
  void download(const void* source, std::span<std::byte> host) override;
  void finish() override {}

  void copy(Rows from, Rows to) override;
  void add(Rows from, Rows to) override;
  void multiply(const Matrix& weights, Rows input, Rows output) override;
  void rms_norm(Rows input, const float* weight, float epsilon, Rows output) override;
  void mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) override;
  void activate_glu(Rows gate, Rows up, GluCaps caps) override;
  void activate_gelu(Rows values, const arithmetic::GeluSeries& series) override;
  void apply_sigmoid_gate(Rows logits, Rows values) override;
  void rotate(Rows turns, Rows values, size_t head_width) override;

  // In attention.cc.
  void run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) override;
  void attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
              Rows output) override;
  void attend_plainly(const PlainAttention& attention, Rows output) override;

  // In selection.cc.
  void score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) override;
  void gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) override;

  // In experts.cc.
  std::vector<Route> route(const RouterWeights& weights, Rows logits) override;
  void run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) override;
  void sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) override;

 private:
  // Shares out rows in tasks large enough to be worth a thread.
  void for_each_row(Rows rows, const std::function<void(size_t row)>& step);
  // Valid until the next call.
  Rows scratch_rows(size_t count, size_t width);

  void attend_rows(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
                   Rows output);
  void run_expert_round(std::span<const ExpertWork> experts, Rows input, GluCaps caps);

  const Kernels& kernels_;
  ThreadPool pool_;
  Multiplier multiplier_;
  HostMemory scratch_;
  std::vector<HostMemory> worker_scratch_;
};

}  // namespace millrace
