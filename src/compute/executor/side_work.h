// Work that other processors do for the main GPU: the CPU, and any further GPUs.
//
// The main GPU holds the activations and the sequences' states. A side processor is sent some input rows, multiplies
// them by weights that it has at hand, and sends its output rows back. Rows are thousands of times smaller than
// weights. Each side processor has a thread, so all of them and the main GPU work at once.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <list>

#include "base/threads.h"
#include "compute/backend.h"
#include "compute/executor/division.h"
#include "storage/checkpoint/config.h"

namespace millrace {

struct SideBackends {
  std::vector<Backend*> gpus;
  Backend* cpu = nullptr;

  bool is_empty() const { return gpus.empty() && cpu == nullptr; }
};

// With further GPUs, a pass has at most this many rows.
inline constexpr size_t kMostSideGpuRows = 8192;

// The size of each buffer that rows cross in. The host and each further GPU have two, and the main GPU has one.
uint64_t side_buffer_bytes(const ModelConfig& config, bool has_side_gpus);

// The main GPU's thread calls it. Processors are numbered with the further GPUs first, and then the CPU.
class SideWork {
 public:
  // Runs on the processor's thread. The rows are in its memory, and the outputs have the shapes that start() was given.
  using Compute = std::function<void(Backend& backend, Rows input, std::span<const Rows> outputs)>;

  struct Job {
    std::vector<Rows> outputs;  // On the main GPU. In all they have at most capacity_floats().
    Compute compute;            // It is destroyed on the caller's thread, so it may own buffers.
    double cpu_seconds = 0;     // By rates(), for a job of the CPU's.
    size_t read_buffers = 0;    // Those of the expert stream that it owns.
  };

  SideWork(const ModelConfig& config, Backend& main, const SideBackends& backends);
  SideWork(const SideWork&) = delete;
  SideWork& operator=(const SideWork&) = delete;
  ~SideWork() { abandon(); }

  size_t gpus() const { return processors_.size() - (has_cpu_ ? 1 : 0); }
  bool has_cpu() const { return has_cpu_; }
  size_t cpu() const { return gpus(); }
  Backend& backend(size_t processor) { return processors_[processor].backend; }
  size_t capacity_floats() const { return host_input_.size_bytes() / sizeof(float); }

  // Finishes all jobs, and then fetches the input of the next ones.
  void take_input(Rows input);
  void start(size_t processor, Job job);
  // Queues the results of the jobs that have ended on the main GPU, and throws their errors. Returns whether any is
  // left.
  bool deliver();
  // Until all are delivered. It calls `meanwhile` again and again.
  void finish(const std::function<void()>& meanwhile = {});
  // Waits for the jobs, and drops their results.
  void abandon() noexcept;
  size_t held_read_buffers() const { return held_read_buffers_; }

  // The rest tells who would finish a further job sooner.

  const HostRates& rates() const { return rates_; }
  void set_rates(const HostRates& rates) { rates_ = rates; }
  // The CPU's rates as they have been lately, beside checksums and uploads.
  HostRates recent_rates() const;
  // Lets a CPU that was found slow be tried again.
  void forget_a_little() { cpu_slowness_ = 1 + 0.75 * (cpu_slowness_ - 1); }
  void count_upload(Fence end, size_t size_bytes);
  double seconds_until_link_is_free();
  // For a further job that takes `cpu_seconds` by rates().
  double seconds_until_cpu_has_done(double cpu_seconds) const;

 private:
  struct Processor {
    explicit Processor(Backend& own_backend) : backend(own_backend) {}

    Backend& backend;
    std::unique_ptr<Buffer> input;  // Both for a GPU.
    std::unique_ptr<Buffer> output;
    uint64_t input_number = 0;
    WorkQueue thread{1};
  };

  struct StartedJob {
    size_t processor = 0;
    Job job;
    float* results = nullptr;     // In `host_output_`, output after output.
    std::future<double> seconds;  // That it took.
  };

  double run(Processor& processor, const StartedJob& started) const;
  void deliver(StartedJob& started);

  Backend& main_;
  bool has_cpu_;
  HostMemory host_input_;
  HostMemory host_output_;
  std::unique_ptr<Buffer> main_buffer_;  // For rows that are not dense.
  Rows input_;                           // In `host_input_`.
  uint64_t input_number_ = 0;
  size_t used_output_floats_ = 0;
  std::deque<Processor> processors_;
  std::list<StartedJob> started_;
  size_t held_read_buffers_ = 0;

  HostRates rates_;
  double cpu_slowness_ = 1;
  double cpu_free_at_seconds_ = 0;
  std::deque<std::pair<Fence, size_t>> uploads_;  // With their bytes.
  size_t upload_bytes_ = 0;
};

}  // namespace millrace
