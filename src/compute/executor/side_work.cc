#include "compute/executor/side_work.h"

#include <algorithm>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/units.h"

namespace millrace {
namespace {

// To wake the CPU's threads and to hand their result back.
constexpr double kCpuJobSeconds = 80e-6;
constexpr double kSlownessLearningRate = 0.05;

size_t floats_in(std::span<const Rows> outputs) {
  size_t floats = 0;
  for (const Rows& output : outputs) floats += output.count * output.width;
  return floats;
}

bool is_dense(Rows rows) { return rows.count == 1 || rows.stride == rows.width; }

std::span<std::byte> bytes_at(float* values, size_t floats) {
  return std::as_writable_bytes(std::span(values, floats));
}

}  // namespace

uint64_t side_buffer_bytes(const ModelConfig& config, bool has_side_gpus) {
  const MlaConfig& mla = config.mla;
  const MoeConfig& moe = config.moe;
  const size_t widest_row =
      std::max({config.vocab_size, config.hidden_width, config.dense_inner_width, config.kda.width(), mla.query_rank,
                mla.heads * std::max(mla.key_width + mla.shared_key_width, mla.value_width),
                moe.shared_experts * moe.inner_width, moe.experts_per_token * moe.latent_width});
  return std::max(kMostCpuRows * widest_row, has_side_gpus ? kMostSideGpuRows * moe.latent_width : 0) * sizeof(float);
}

SideWork::SideWork(const ModelConfig& config, Backend& main, const SideBackends& backends)
    : main_(main),
      has_cpu_(backends.cpu != nullptr),
      host_input_(side_buffer_bytes(config, !backends.gpus.empty())),
      host_output_(host_input_.size_bytes()),
      main_buffer_(main.allocate(host_input_.size_bytes())) {
  main.link()->pin(host_input_);
  main.link()->pin(host_output_);
  for (Backend* gpu : backends.gpus) {
    Processor& processor = processors_.emplace_back(*gpu);
    processor.input = gpu->allocate(host_input_.size_bytes());
    processor.output = gpu->allocate(host_output_.size_bytes());
  }
  if (has_cpu_) processors_.emplace_back(*backends.cpu);
}

void SideWork::take_input(Rows input) {
  finish();
  require(input.count * input.width <= capacity_floats(), "an input fits the side processors' buffer");
  const Rows dense =
      Rows::dense(is_dense(input) ? static_cast<void*>(input.data) : main_buffer_->address(), input.count, input.width);
  if (dense.data != input.data) main_.copy(input, dense);
  input_ = Rows::dense(host_input_.data(), input.count, input.width);
  main_.download(dense.data, bytes_at(input_.data, input.count * input.width));
  ++input_number_;
}

void SideWork::start(size_t processor, Job job) {
  const size_t floats = floats_in(job.outputs);
  require(floats <= capacity_floats(), "a job's outputs fit the side processors' buffer");
  if (used_output_floats_ + floats > capacity_floats()) finish();
  if (started_.empty()) used_output_floats_ = 0;
  if (processor == cpu()) cpu_free_at_seconds_ = now_seconds() + seconds_until_cpu_has_done(job.cpu_seconds);
  held_read_buffers_ += job.read_buffers;
  StartedJob& started =
      started_.emplace_back(StartedJob{processor, std::move(job), host_output_.as<float>() + used_output_floats_});
  used_output_floats_ += floats;
  const auto task = std::make_shared<std::packaged_task<double()>>(
      [this, &started] { return run(processors_[started.processor], started); });
  started.seconds = task->get_future();
  processors_[processor].thread.post([task] { (*task)(); });
}

double SideWork::run(Processor& processor, const StartedJob& started) const {
  const Stopwatch time;
  Rows input = input_;
  float* results = started.results;
  if (processor.input) {
    input.data = reinterpret_cast<float*>(processor.input->address());
    results = reinterpret_cast<float*>(processor.output->address());
    if (processor.input_number != input_number_)
      processor.backend.upload(bytes_at(input_.data, input.count * input.width), input.data);
    processor.input_number = input_number_;
  }
  std::vector<Rows> outputs;
  size_t floats = 0;
  for (const Rows& output : started.job.outputs) {
    outputs.push_back(Rows::dense(results + floats, output.count, output.width));
    floats += output.count * output.width;
  }
  started.job.compute(processor.backend, input, outputs);
  if (processor.input) processor.backend.download(results, bytes_at(started.results, floats));
  return time.seconds();
}

void SideWork::deliver(StartedJob& started) {
  const double seconds = started.seconds.get();
  if (started.processor == cpu()) {
    const double slowness = std::clamp(seconds / (started.job.cpu_seconds + kCpuJobSeconds / 2), 0.5, 8.0);
    cpu_slowness_ += kSlownessLearningRate * (slowness - cpu_slowness_);
  }
  float* results = started.results;
  for (const Rows& output : started.job.outputs) {
    const Rows dense = Rows::dense(main_buffer_->address(), output.count, output.width);
    main_.upload(bytes_at(results, output.count * output.width), is_dense(output) ? output.data : dense.data);
    if (!is_dense(output)) main_.copy(dense, output);
    results += output.count * output.width;
  }
}

bool SideWork::deliver() {
  for (auto started = started_.begin(); started != started_.end();) {
    if (started->seconds.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      ++started;
      continue;
    }
    StartedJob ended = std::move(*started);
    started = started_.erase(started);
    held_read_buffers_ -= ended.job.read_buffers;
    deliver(ended);
  }
  if (std::ranges::find(started_, cpu(), &StartedJob::processor) == started_.end()) cpu_free_at_seconds_ = 0;
  return !started_.empty();
}

void SideWork::finish(const std::function<void()>& meanwhile) {
  while (deliver()) {
    if (meanwhile) meanwhile();
    std::this_thread::yield();
  }
}

void SideWork::abandon() noexcept {
  for (const StartedJob& started : started_) started.seconds.wait();
  started_.clear();
  held_read_buffers_ = 0;
  cpu_free_at_seconds_ = 0;
}

HostRates SideWork::recent_rates() const {
  return {rates_.link_bytes_per_second, rates_.memory_bytes_per_second / cpu_slowness_,
          rates_.expert_bytes_per_second / cpu_slowness_, rates_.operations_per_second / cpu_slowness_};
}

void SideWork::count_upload(Fence end, size_t size_bytes) {
  if (!has_cpu_) return;
  seconds_until_link_is_free();  // Forgets those that have passed.
  uploads_.emplace_back(std::move(end), size_bytes);
  upload_bytes_ += size_bytes;
}

double SideWork::seconds_until_link_is_free() {
  for (; !uploads_.empty() && main_.link()->has_passed(uploads_.front().first); uploads_.pop_front())
    upload_bytes_ -= uploads_.front().second;
  // The first is half done, on average.
  return uploads_.empty() ? 0 : ratio(upload_bytes_ - uploads_.front().second / 2, rates_.link_bytes_per_second);
}

double SideWork::seconds_until_cpu_has_done(double cpu_seconds) const {
  return std::max(cpu_free_at_seconds_ - now_seconds(), kCpuJobSeconds) + cpu_slowness_ * cpu_seconds;
}

}  // namespace millrace
