#pragma once

#include "base/units.h"
#include "compute/cpu/cpu_backend.h"
#include "support/fake_link.h"

namespace millrace {

// The CPU's kernels behind a Link, for testing all that a GPU needs from the host. Operations count as queued until
// something has waited for them, and their operands must be in this backend's allocations. See FakeLink for the rest.
class FakeGpu : public Backend {
 public:
  explicit FakeGpu(size_t threads = 1, const Cancellation& cancellation = Cancellation::never(),
                   uint64_t memory_bytes = 4096 * kMiB)
      : cpu_(threads, cancellation), link_(memory_bytes) {}

  std::string description() const override { return "fake GPU"; }
  FakeLink* link() override { return &link_; }

  std::unique_ptr<Buffer> allocate(size_t size_bytes) override { return link_.allocate(size_bytes); }
  void upload(std::span<const std::byte> host, void* destination) override;
  void download(const void* source, std::span<std::byte> host) override;
  void finish() override { link_.wait_for(link_.mark_operations()); }

  void copy(Rows from, Rows to) override;
  void add(Rows from, Rows to) override;
  void multiply(const Matrix& weights, Rows input, Rows output) override;
  void rms_norm(Rows input, const float* weight, float epsilon, Rows output) override;
  void mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) override;
  void activate_glu(Rows gate, Rows up, GluCaps caps) override;
  void activate_gelu(Rows values, const arithmetic::GeluSeries& series) override;
  void apply_sigmoid_gate(Rows logits, Rows values) override;
  void rotate(Rows turns, Rows values, size_t head_width) override;
  void run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) override;
  void attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
              Rows output) override;
  void attend_plainly(const PlainAttention& attention, Rows output) override;
  void score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) override;
  void gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) override;
  std::vector<Route> route(const RouterWeights& weights, Rows logits) override;
  void run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) override;
  void sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) override;

 private:
  CpuBackend cpu_;
  FakeLink link_;
};

}  // namespace millrace
