// The processors that `--device` names, opened.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/cancellation.h"
#include "compute/executor/side_work.h"
#include "engine/memory_plan.h"

namespace millrace {

using BackendMaker = std::function<std::unique_ptr<Backend>(size_t threads, const Cancellation& cancellation)>;

struct DeviceOptions {
  std::string_view device;  // auto, or a list of cpu, cuda and cuda:N.
  size_t threads = 0;       // 0 is one for each usable core.
  Notice notice;
  // For tests. It makes the backend of a single name, and each GPU of a list.
  BackendMaker make_backend;
};

struct Processors {
  // Holds the activations and the sequences' states. It is the first GPU, if there is any.
  std::unique_ptr<Backend> main;
  std::vector<std::unique_ptr<Backend>> side_gpus;
  std::unique_ptr<Backend> side_cpu;
  size_t cpu_threads = 0;
  std::string reason;  // For the main one. Empty unless the choice was left to Millrace.

  // Each GPU gets `gpu_bytes` at most, and GPUs that are one card share its free memory equally.
  MemoryBudgets budgets(std::optional<uint64_t> host_bytes, std::optional<uint64_t> gpu_bytes,
                        const Notice& notice) const;
  Helpers helpers(std::optional<uint64_t> gpu_bytes) const;
  // Closes those that a memory plan has left out, and returns the others.
  SideBackends keep_only(const Helpers& helpers);
  std::string description() const;

 private:
  uint64_t share_of_card(Backend& gpu) const;
};

// Throws an Error for an unknown name, and for a named GPU that cannot be used.
Processors open_processors(const DeviceOptions& options, const Cancellation& cancellation);

}  // namespace millrace
