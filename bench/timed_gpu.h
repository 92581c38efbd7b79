#pragma once

#include "backend/backend.h"

namespace millrace {

struct GpuTimes {
  double call_seconds = 0;       // What the host spends on each launch or copy.
  double operation_seconds = 0;  // What the GPU spends on each operation, beside the following.
  double attention_seconds_per_row = 0;
  double expert_seconds = 0;
  double expert_seconds_per_row = 0;
  double copy_seconds_per_byte = 0;  // In each direction.
};

// A GPU that takes time and computes nothing, so that the host's side can be timed anywhere. Each of its three queues
// is the time at which it will end. Routes must be injected, and logits are zero.
class TimedGpu final : public Backend, public Link {
 public:
  GpuTimes times;

  std::string description() const override { return "timed GPU"; }
  Link* link() override { return this; }
  std::unique_ptr<Buffer> allocate(size_t size_bytes) override;
  void upload(std::span<const std::byte>, void*) override { launch(); }
  void download(const void*, std::span<std::byte>) override { finish(); }
  void finish() override { wait_for(mark_operations()); }

  void copy(Rows, Rows) override { launch(); }
  void add(Rows, Rows) override { launch(); }
  void multiply(const Matrix&, Rows, Rows) override { launch(); }
  void rms_norm(Rows, const float*, float, Rows) override { launch(); }
  void mix_residuals(std::span<const Rows>, const float*, float, Rows) override { launch(); }
  void activate_glu(Rows, Rows, GluCaps) override { launch(); }
  void apply_sigmoid_gate(Rows, Rows) override { launch(); }
  void run_kda(const KdaWeights&, Rows input, std::span<const KdaSequence>, Rows) override { launch_attention(input); }
  void attend(const AttentionWeights&, Rows queries, std::span<const AttentionContext>, Rows) override {
    launch_attention(queries);
  }
  std::vector<Route> route(const RouterWeights& weights, Rows logits) override;
  void run_experts(std::span<const ExpertWork> experts, Rows, GluCaps) override;
  void sum_rows(Rows, std::span<const WeightedRow>, Rows) override { launch(); }

  uint64_t free_memory_bytes() const override { return UINT64_MAX; }
  void pin(const HostMemory&) override {}
  Fence start_upload(std::span<const std::byte> host, void*, const Fence& after) override {
    return start_copy(uploads_end_seconds_, host.size(), after);
  }
  Fence start_download(const void*, std::span<std::byte> host, const Fence& after) override {
    return start_copy(downloads_end_seconds_, host.size(), after);
  }
  Fence mark_operations() override { return std::make_shared<double>(operations_end_seconds_); }
  void hold_operations(const Fence& until) override;
  bool has_passed(const Fence& fence) override;
  void wait_for(const Fence& fence) override;
  double measure_memory_bytes_per_second() override { return 0; }
  double measure_operations_per_second() override { return 0; }

 private:
  double make_call() const;
  void launch(double more_seconds = 0);
  void launch_attention(Rows input) { launch(static_cast<double>(input.count) * times.attention_seconds_per_row); }
  Fence start_copy(double& queue_end_seconds, size_t size_bytes, const Fence& after) const;

  double operations_end_seconds_ = 0;
  double uploads_end_seconds_ = 0;
  double downloads_end_seconds_ = 0;
};

}  // namespace millrace
