#include "compute/cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/system.h"

namespace millrace {
namespace {

constexpr size_t kTaskFloats = 16384;
constexpr size_t kCopyTaskBytes = 2 * kMiB;

void require_same_shape(Rows left, Rows right) {
  require(left.count == right.count && left.width == right.width, "an operation's rows have one shape");
}

}  // namespace

CpuBackend::CpuBackend(size_t threads, const Cancellation& cancellation, const Kernels& kernels)
    : kernels_(kernels), pool_(threads, cancellation), multiplier_(kernels, pool_), worker_scratch_(pool_.size()) {}

std::string CpuBackend::description() const {
  return fmt::format("CPU ({}, {} thread{})", kernels_.instruction_set, pool_.size(), pool_.size() == 1 ? "" : "s");
}

void CpuBackend::help_with(const std::shared_ptr<PostedJobs>& jobs) {
  if (4 * pool_.size() > 3 * usable_cores()) pool_.help_with(jobs);
}

std::unique_ptr<Buffer> CpuBackend::allocate(size_t size_bytes) { return std::make_unique<HostBuffer>(size_bytes); }

void CpuBackend::upload(std::span<const std::byte> host, void* destination) {
  copy_in_parallel(pool_, host, static_cast<std::byte*>(destination), kCopyTaskBytes);
}

void CpuBackend::download(const void* source, std::span<std::byte> host) {
  copy_in_parallel(pool_, {static_cast<const std::byte*>(source), host.size()}, host.data(), kCopyTaskBytes);
}

void CpuBackend::for_each_row(Rows rows, const std::function<void(size_t)>& step) {
  const size_t task_rows = divide_up(kTaskFloats, std::max<size_t>(rows.width, 1));
  pool_.for_each(divide_up(rows.count, task_rows), [&](size_t task, size_t) {
    for (size_t row = task * task_rows; row < std::min(rows.count, (task + 1) * task_rows); ++row) step(row);
  });
}

Rows CpuBackend::scratch_rows(size_t count, size_t width) {
  scratch_.reserve(count * width * sizeof(float));
  return Rows::dense(scratch_.data(), count, width);
}

void CpuBackend::copy(Rows from, Rows to) {
  require_same_shape(from, to);
  for_each_row(from, [&](size_t row) { std::copy_n(from.row(row), from.width, to.row(row)); });
}

void CpuBackend::add(Rows from, Rows to) {
  require_same_shape(from, to);
  for_each_row(from, [&](size_t row) { kernels_.add_scaled(from.row(row), 1, to.row(row), from.width); });
}

void CpuBackend::multiply(const Matrix& weights, Rows input, Rows output) {
  const Product product{weights, input, output};
  multiplier_.run({&product, 1});
}

void CpuBackend::rms_norm(Rows input, const float* weight, float epsilon, Rows output) {
  require_same_shape(input, output);
  for_each_row(input,
               [&](size_t row) { kernels_.rms_norm(input.row(row), weight, epsilon, output.row(row), input.width); });
}

void CpuBackend::mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) {
  const size_t width = output.width;
  for_each_row(output, [&](size_t row) {
    std::vector<float> scores;
    scores.reserve(sources.size());
    for (const Rows& source : sources) {
      const float squares = kernels_.dot(source.row(row), source.row(row), width);
      scores.push_back(kernels_.dot(source.row(row), query, width) * arithmetic::norm_factor(squares, width, epsilon));
    }
    arithmetic::apply_softmax(scores.data(), scores.size());
    std::fill_n(output.row(row), width, 0.0F);
    for (size_t index = 0; index < sources.size(); ++index) {
      kernels_.add_scaled(sources[index].row(row), scores[index], output.row(row), width);
    }
  });
}

void CpuBackend::activate_glu(Rows gate, Rows up, GluCaps caps) {
  require_same_shape(gate, up);
  for_each_row(gate, [&](size_t row) { kernels_.activate_glu(gate.row(row), up.row(row), caps, gate.width); });
}

void CpuBackend::activate_gelu(Rows values, const arithmetic::GeluSeries& series) {
  for_each_row(values, [&](size_t row) { kernels_.activate_gelu(values.row(row), series, values.width); });
}

void CpuBackend::apply_sigmoid_gate(Rows logits, Rows values) {
  require_same_shape(logits, values);
  for_each_row(values,
               [&](size_t row) { kernels_.apply_sigmoid_gate(logits.row(row), values.row(row), values.width); });
}

void CpuBackend::rotate(Rows turns, Rows values, size_t head_width) {
  for_each_row(values, [&](size_t row) {
    const float* turn = turns.row(row);
    for (size_t head_end = head_width; head_end <= values.width; head_end += head_width) {
      float* pairs = values.row(row) + head_end - turns.width;
      for (size_t at = 0; at < turns.width; at += 2) arithmetic::turn_pair(turn + at, pairs + at);
    }
  });
}

}  // namespace millrace
