#pragma once

#include "compute/vulkan/operations.h"
#include "compute/vulkan/vulkan_link.h"

namespace millrace::vulkan {

class VulkanBackend final : public GpuBackend {
 public:
  VulkanBackend(std::shared_ptr<const Device> device, HostAccess access, const Cancellation& cancellation)
      : device_(std::move(device)), queue_(*device_, cancellation), link_(device_, queue_, access) {}
  // Operations may wait for the link's lanes, which end first.
  ~VulkanBackend() override { queue_.lane().settle(); }

  std::string description() const override;
  Link* link() override { return link_.access() == HostAccess::kInPlace ? nullptr : &link_; }
  Gpu* gpu() override { return &link_; }

  std::unique_ptr<Buffer> allocate(size_t size_bytes) override { return queue_.allocate(size_bytes); }
  void upload(std::span<const std::byte> host, void* destination) override;
  void download(const void* source, std::span<std::byte> host) override;
  void finish() override { queue_.finish(); }

  void copy(Rows from, Rows to) override { vulkan::copy(queue_, from, to, to.count); }
  void add(Rows from, Rows to) override { vulkan::add(queue_, from, to); }
  void multiply(const Matrix& weights, Rows input, Rows output) override;
  void rms_norm(Rows input, const float* weight, float epsilon, Rows output) override {
    vulkan::rms_norm(queue_, input, weight, epsilon, output);
  }
  void mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) override {
    vulkan::mix_residuals(queue_, sources, query, epsilon, output);
  }
  void activate_glu(Rows gate, Rows up, GluCaps caps) override { vulkan::activate_glu(queue_, gate, up, caps); }
  void activate_gelu(Rows values, const arithmetic::GeluSeries& series) override {
    vulkan::activate_gelu(queue_, values, series);
  }
  void apply_sigmoid_gate(Rows logits, Rows values) override { vulkan::apply_sigmoid_gate(queue_, logits, values); }
  void rotate(Rows turns, Rows values, size_t head_width) override {
    vulkan::rotate(queue_, turns, values, head_width);
  }
  void run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) override {
    vulkan::run_kda(queue_, weights, input, sequences, output);
  }
  void attend_plainly(const PlainAttention& attention, Rows output) override {
    vulkan::attend_plainly(queue_, attention, output);
  }
  void sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) override {
    vulkan::sum_rows(queue_, input, terms, output);
  }

 private:
  float* scratch(size_t floats) override { return queue_.scratch(floats); }
  void multiply_listed(std::span<const ListedProduct> products, Rows input,
                       std::span<const uint32_t> input_rows) override;
  void attend_round(const AttentionWeights& weights, Rows queries, const AttentionRound& round, Rows output) override {
    vulkan::attend(queue_, weights, queries, round, output);
  }
  void score_round(const IndexQueries& index, const AttentionRound& round, Rows scores) override {
    vulkan::score_positions(queue_, index, round, scores);
  }
  void gather_round(Rows scores, const AttentionRound& round, size_t entry_width, Rows chosen) override {
    vulkan::gather_best(queue_, scores, round, entry_width, chosen);
  }
  const Route* queue_routes(const RouterWeights& weights, Rows logits) override;
  void copy_bytes(const Place& from, const Place& to, size_t size_bytes);

  std::shared_ptr<const Device> device_;
  Queue queue_;
  VulkanLink link_;
};

}  // namespace millrace::vulkan
