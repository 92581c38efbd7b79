#include "compute/executor/division.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/stopwatch.h"
#include "base/units.h"

namespace millrace {
namespace {

// The link cannot be kept busy all the time, since uploads wait for their slots and their experts.
constexpr double kLinkLoad = 0.85;
constexpr double kShareSteps = 8;

constexpr size_t kTrialRows = 24;
constexpr size_t kTrialUploads = 8;

double rounded_share(double part_bytes, double whole_bytes) {
  if (std::max(part_bytes, 0.0) >= whole_bytes) return 1;
  return std::round(kShareSteps * std::max(part_bytes, 0.0) / whole_bytes) / kShareSteps;
}

}  // namespace

double distinct_experts(const MoeConfig& moe, size_t rows, double spread) {
  return distinct_experts(moe, std::pow(rows, spread));
}

double distinct_experts(const MoeConfig& moe, double independent_rows) {
  const double chosen = ratio(moe.experts_per_token, moe.experts);
  return (1 - std::pow(1 - chosen, independent_rows)) / chosen;
}

double HostRates::cpu_trunk_seconds(double size_bytes, size_t rows) const {
  return size_bytes * std::max(1 / memory_bytes_per_second,
                               static_cast<double>(rows) * kOperationsPerTrunkByte / operations_per_second);
}

double HostRates::cpu_expert_seconds(double size_bytes, size_t rows) const {
  return size_bytes * (1 / expert_bytes_per_second +
                       static_cast<double>(rows - 1) * kOperationsPerExpertByte / operations_per_second);
}

HostRates measure_host_rates(Backend& gpu, Backend& cpu, const BufferPool& pool, size_t buffers, const Matrix& expert) {
  const size_t value_bytes = expert.scales_offset();
  const size_t expert_bytes = expert.patches_offset();
  std::vector<std::shared_ptr<HostMemory>> held(buffers);
  for (std::shared_ptr<HostMemory>& buffer : held) {
    buffer = pool.take();
    gpu.link()->pin(*buffer);
    std::memset(buffer->data() + value_bytes, 127, expert_bytes - value_bytes);  // A scale of 0 is slow to multiply by.
  }
  const HostMemory rows(kTrialRows * (expert.columns + expert.rows) * sizeof(float));
  const Rows input = Rows::dense(rows.data(), kTrialRows, expert.columns);
  const auto seconds_to_multiply = [&](Matrix shape, size_t row_count, size_t count) {
    const Stopwatch time;
    for (const std::shared_ptr<HostMemory>& buffer : std::span(held).first(count)) {
      cpu.multiply(Matrix::over(shape.format, shape.rows, shape.columns, buffer->data()), input.rows(0, row_count),
                   Rows::dense(input.row(kTrialRows), row_count, shape.rows));
    }
    return time.seconds() / static_cast<double>(count);
  };
  const Matrix bf16{WeightFormat::kBf16, expert.rows / 4, expert.columns};
  seconds_to_multiply(expert, kTrialRows, 1);  // Wakes the cores, and has the scratch allocated.
  HostRates rates;
  rates.operations_per_second =
      ratio(2 * kTrialRows * expert.rows * expert.columns, seconds_to_multiply(expert, kTrialRows, 1));
  rates.memory_bytes_per_second = ratio(bf16.scales_offset(), seconds_to_multiply(bf16, 1, buffers));
  rates.expert_bytes_per_second = ratio(expert_bytes, seconds_to_multiply(expert, 1, buffers));

  const std::unique_ptr<Buffer> destination = gpu.allocate(expert_bytes);
  gpu.finish();
  const Stopwatch time;
  Fence last;
  for (size_t upload = 0; upload < kTrialUploads; ++upload)
    last = gpu.link()->start_upload(held[upload % buffers]->bytes().first(expert_bytes), destination->address(), {});
  gpu.link()->wait_for(last);
  rates.link_bytes_per_second = ratio(kTrialUploads * expert_bytes, time.seconds());
  return rates;
}

// The trunk is known in advance, so its uploads take none of the pass's time as long as the link keeps up. They are
// worth most where the CPU's product would hold up the drives. The link's next call is the experts.
UploadShares choose_upload_shares(const HostWork& work, const HostRates& rates) {
  if (work.rows > kMostCpuRows) return {};
  const double all_bytes = work.exposed_bytes + work.hidden_bytes + work.expert_bytes;
  if (all_bytes == 0) return {};
  const double link_rate = kLinkLoad * rates.link_bytes_per_second;
  const double cpu_seconds = rates.cpu_trunk_seconds(work.exposed_bytes + work.hidden_bytes, work.rows) +
                             rates.cpu_expert_seconds(work.expert_bytes, std::lround(work.expert_rows));
  const double seconds = std::max(work.read_seconds, all_bytes / (link_rate + all_bytes / cpu_seconds));
  const double link_bytes = link_rate * seconds;
  return {rounded_share(link_bytes, work.exposed_bytes),
          rounded_share(link_bytes - work.exposed_bytes - work.expert_bytes, work.hidden_bytes)};
}

}  // namespace millrace
