#include "compute/cuda/cuda_backend.h"

#include <cstring>

#include "base/error.h"

namespace millrace::cuda {
namespace {

// Up to this size, kernels make a copy, so that it does not wait behind the link's large copies.
constexpr size_t kMaxQueuedCopyBytes = Queue::kMaxListBytes;
// Keeps a round's two products for each expert within one launch and one list.
constexpr size_t kMaxRoundRows = 16384;

}  // namespace

std::string CudaBackend::description() const {
  return fmt::format("GPU {} ({}, {})", ordinal_, queue_.gpu().name, format_bytes(queue_.gpu().totalGlobalMem));
}

std::unique_ptr<Buffer> CudaBackend::allocate(size_t size_bytes) {
  queue_.select();
  auto memory = std::make_unique<DeviceMemory>(size_bytes);
  // Zeroed before this returns, since the link's copies are not ordered against the queue.
  if (size_bytes > 0) check(cudaMemsetAsync(memory->address(), 0, size_bytes, clearing_.get()), "clear its memory");
  check(cudaStreamSynchronize(clearing_.get()), "clear its memory");
  return memory;
}

void CudaBackend::copy_and_wait(const void* from, void* to, size_t size_bytes) {
  queue_.select();
  if (size_bytes > 0) check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, queue_.stream()), "copy");
  queue_.finish();
}

void CudaBackend::upload(std::span<const std::byte> host, void* destination) {
  if (host.size() > kMaxQueuedCopyBytes) return copy_and_wait(host.data(), destination, host.size());
  if (!host.empty()) queue_.stage(host, static_cast<std::byte*>(destination));
}

void CudaBackend::download(const void* source, std::span<std::byte> host) {
  if (host.empty() || host.size() > kMaxQueuedCopyBytes) return copy_and_wait(source, host.data(), host.size());
  std::byte* mapped = queue_.take_mapped(host.size());
  copy_bytes(queue_, static_cast<const std::byte*>(source), mapped, host.size());
  queue_.finish();
  std::memcpy(host.data(), mapped, host.size());
}

void CudaBackend::multiply(const Matrix& weights, Rows input, Rows output) {
  require(input.count == output.count, "a product has an output row for each input row");
  if (weights.format == WeightFormat::kF32) return multiply_plainly(queue_, {weights, input, output});
  const Product product{weights, 0, output};
  cuda::multiply(queue_, {&product, 1}, input, {});
}

std::vector<Route> CudaBackend::route_beside(const RouterWeights& weights, Rows logits,
                                             const std::function<void()>& meanwhile) {
  std::vector<Route> routes;
  const size_t row_bytes = weights.experts_per_row * sizeof(Route);
  size_t first = 0;
  do {
    const size_t count = std::min(Queue::kMaxListBytes / row_bytes, logits.count - first);
    auto* mapped = reinterpret_cast<Route*>(queue_.take_mapped(count * row_bytes));
    cuda::route(queue_, weights, logits.rows(first, count), mapped);
    const Fence routed = link_.mark_operations();
    first += count;
    if (first == logits.count) meanwhile();
    link_.wait_for(routed);
    routes.insert(routes.end(), mapped, mapped + count * weights.experts_per_row);
  } while (first < logits.count);
  return routes;
}

void CudaBackend::run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) {
  if (experts.empty()) return;
  const size_t most_rows = std::clamp<size_t>(kRoundScratchFloats / 2 / experts.front().gate.rows, 1, kMaxRoundRows);
  for_each_round(experts, most_rows, [&](const auto& round) { run_expert_round(round, input, caps); });
}

void CudaBackend::run_expert_round(std::span<const ExpertWork> experts, Rows input, GluCaps caps) {
  std::vector<uint32_t> input_rows;
  for (const ExpertWork& expert : experts)
    input_rows.insert(input_rows.end(), expert.input_rows.begin(), expert.input_rows.end());
  const size_t width = experts.front().gate.rows;
  const Rows scratch = Rows::dense(queue_.scratch(input_rows.size() * 2 * width), input_rows.size(), 2 * width);
  const Rows gate = scratch.columns(0, width);
  const Rows up = scratch.columns(width, width);

  std::vector<Product> inward;
  std::vector<Product> outward;
  uint32_t first = 0;
  for (const ExpertWork& expert : experts) {
    inward.push_back({expert.gate, first, gate.rows(first, expert.output.count)});
    inward.push_back({expert.up, first, up.rows(first, expert.output.count)});
    outward.push_back({expert.down, first, expert.output});
    first += expert.output.count;
  }
  cuda::multiply(queue_, inward, input, input_rows);
  activate_glu(gate, up, caps);
  cuda::multiply(queue_, outward, gate, {});
}

}  // namespace millrace::cuda
