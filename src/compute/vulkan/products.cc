// Chooses a kernel and a shape for each product. All give the same bits, so the choice is free to follow speed.
#include <bit>

#include "compute/vulkan/operations.h"

namespace millrace::vulkan {
namespace {

constexpr size_t kNarrowThreads = 128;
constexpr size_t kMostStepGroups = 32;
constexpr size_t kFewRows = 8;
constexpr size_t kMostNarrowRows = 16;
constexpr size_t kWideOutputs = 128;
// Enough to keep the memory of the largest GPU busy.
constexpr size_t kWantedThreads = 49'000;

struct KernelJob {
  VkDeviceAddress values = 0;
  VkDeviceAddress scales = 0;
  VkDeviceAddress patches = 0;
  VkDeviceAddress inputs = 0;
  VkDeviceAddress input_rows = 0;
  VkDeviceAddress results = 0;
  uint32_t result_stride = 0;
  uint32_t rows = 0;
};

struct Products {
  KernelJob only_job;
  VkDeviceAddress jobs = 0;
  uint32_t input_stride = 0;
  uint32_t outputs = 0;
  uint32_t columns = 0;
  uint32_t row_bytes = 0;
  uint32_t step_groups_log2 = 0;
};

// A kernel, and what one of its workgroups computes.
struct Tiling {
  Kernel kernel;
  size_t rows = 0;
  size_t outputs = 0;
  uint32_t step_groups_log2 = 0;
};

Job rows_of(const Job& job, size_t first, size_t count) {
  if (job.input_rows.empty()) return {job.weights, job.input.rows(first, count), job.output.rows(first, count)};
  if (count == 1) return {job.weights, job.input.rows(job.input_rows[first], 1), job.output.rows(first, 1)};
  return {job.weights, job.input, job.output.rows(first, count), job.input_rows.subspan(first, count)};
}

void launch(Queue& queue, const Tiling& tiling, std::span<const Job> jobs) {
  std::vector<uint32_t> input_rows;
  for (const Job& job : jobs) input_rows.insert(input_rows.end(), job.input_rows.begin(), job.input_rows.end());
  VkDeviceAddress listed_rows = input_rows.empty() ? 0 : queue.list<uint32_t>(input_rows);
  std::vector<KernelJob> listed;
  size_t most_rows = 0;
  for (const auto& [weights, input, output, rows] : jobs) {
    listed.push_back({address_of(weights.values), address_of(weights.scales), address_of(weights.patches),
                      address_of(input.data), rows.empty() ? address_of(input.data) : listed_rows,
                      address_of(output.data), static_cast<uint32_t>(output.stride),
                      static_cast<uint32_t>(output.count)});
    listed_rows += rows.size_bytes();
    most_rows = std::max(most_rows, output.count);
  }
  const Job& first = jobs.front();
  queue.run_beside(tiling.kernel,
                   {divide_up(first.output.width, tiling.outputs), divide_up(most_rows, tiling.rows), jobs.size()},
                   Products{listed.front(), jobs.size() > 1 ? queue.list<KernelJob>(listed) : listed.front().inputs,
                            static_cast<uint32_t>(first.input.stride), static_cast<uint32_t>(first.output.width),
                            static_cast<uint32_t>(first.input.width), static_cast<uint32_t>(first.weights.row_bytes()),
                            tiling.step_groups_log2});
}

Tiling plain_tiling(WeightFormat format, bool transposes) {
  return {{"plain_product", {static_cast<uint32_t>(format), 0, transposes ? 1U : 0U}}, 4, 64};
}

// The fewer the outputs, the more threads must share their columns.
Tiling narrow_tiling(Kernel kernel, std::span<const Job> jobs) {
  const Matrix& shape = jobs.front().weights;
  const bool is_one_row = std::ranges::all_of(jobs, [](const Job& job) { return job.output.count == 1; });
  const uint32_t rows = is_one_row ? 1 : kFewRows;
  const uint32_t thread_outputs = shape.format == WeightFormat::kMxfp4 ? 4 : 2;
  uint32_t step_groups = 8;
  while (is_one_row && step_groups < kMostStepGroups && step_groups < shape.columns / arithmetic::kChainTerms &&
         jobs.size() * shape.rows / thread_outputs * step_groups < kWantedThreads)
    step_groups *= 2;
  kernel.shader = "narrow_product";
  kernel.constants[2] = rows;
  return {kernel, rows, kNarrowThreads / step_groups * thread_outputs,
          static_cast<uint32_t>(std::countr_zero(step_groups))};
}

Tiling wide_tiling(Kernel kernel, size_t rows) {
  kernel.shader = "wide_product";
  kernel.constants[2] = rows / 8;
  return {kernel, rows, kWideOutputs};
}

// The address bits that are set in any start of a row.
uint64_t bits_of_starts(const void* start, size_t stride_bytes) { return address_of(start) | stride_bytes; }

// A job's rows go to the widest workgroups that they fill well, and those left over to narrower ones.
void launch_by_width(Queue& queue, const Kernel& kernel, std::span<const Job> jobs) {
  std::vector<Job> left(jobs.begin(), jobs.end());
  const size_t most_block_rows = queue.device().adapter().has_many_registers ? 64 : 32;
  for (size_t block_rows = most_block_rows; block_rows >= 32; block_rows /= 2) {
    const size_t most_left_rows = block_rows == 32 ? kMostNarrowRows : block_rows / 2;
    std::vector<Job> taken;
    for (Job& job : left) {
      const size_t count = job.output.count;
      const size_t rest = count % block_rows <= most_left_rows ? count % block_rows : 0;
      if (count > rest) taken.push_back(rows_of(job, 0, count - rest));
      job = rows_of(job, count - rest, rest);
    }
    std::erase_if(left, [](const Job& job) { return job.output.count == 0; });
    if (!taken.empty()) launch(queue, wide_tiling(kernel, block_rows), taken);
  }
  if (!left.empty()) launch(queue, narrow_tiling(kernel, left), left);
}

void launch_all(Queue& queue, std::span<const Job> jobs) {
  uint64_t weight_bits = 0;
  uint64_t input_bits = 0;
  for (const Job& job : jobs) {
    weight_bits |= bits_of_starts(job.weights.values, job.weights.row_bytes());
    input_bits |= bits_of_starts(job.input.data, job.input.stride * sizeof(float));
  }
  const Matrix& shape = jobs.front().weights;
  if (shape.format == WeightFormat::kF32 || shape.columns % arithmetic::kChainTerms != 0 || weight_bits % 4 != 0 ||
      input_bits % 16 != 0)
    return launch(queue, plain_tiling(shape.format, false), jobs);
  launch_by_width(queue, {"", {static_cast<uint32_t>(shape.format), weight_bits % 16 == 0 ? 1U : 0U}}, jobs);
}

}  // namespace

void multiply(Queue& queue, std::span<const Job> jobs) {
  const Matrix& shape = jobs.front().weights;
  const auto row_operations = static_cast<double>(2 * shape.rows * shape.columns);
  const auto rows_in_time = static_cast<uint64_t>(ratio(Queue::kMostSubmittedOperations, row_operations));
  const auto most_rows = static_cast<size_t>(round_up(std::clamp<uint64_t>(rows_in_time, 1, kMostWorkgroups), 64));
  std::vector<Job> round;
  size_t round_rows = 0;
  const auto end_round = [&] {
    if (!round.empty() && shape.rows > 0) launch_all(queue, round);
    queue.count_operations(row_operations * static_cast<double>(std::exchange(round_rows, 0)));
    round.clear();
  };
  for (const Job& job : jobs) {
    for (size_t first = 0; first < job.output.count; first += most_rows) {
      const size_t count = std::min(most_rows, job.output.count - first);
      if (round_rows + count > most_rows) end_round();
      round.push_back(rows_of(job, first, count));
      round_rows += count;
    }
  }
  end_round();
}

void multiply_transposed(Queue& queue, std::span<const Job> jobs) {
  launch(queue, plain_tiling(jobs.front().weights.format, true), jobs);
}

}  // namespace millrace::vulkan
