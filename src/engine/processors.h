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
#include "storage/reading/stored_model.h"

namespace millrace {

using BackendMaker = std::function<std::unique_ptr<Backend>(size_t threads, const Cancellation& cancellation)>;

struct DeviceOptions {
  std::string_view device;  // See choose_devices().
  size_t threads = 0;       // 0 is one for each usable core.
  Notice notice;
  // For tests. It makes the backend of a single name, and each GPU of a list.
  BackendMaker make_backend;
};

struct MemoryShares {
  MemoryBudgets budgets;
  Helpers helpers;
};

struct Processors {
  // Holds the activations and the sequences' states. It is the first GPU, if there is any.
  std::unique_ptr<Backend> main;
  std::vector<std::unique_ptr<Backend>> side_gpus;
  std::unique_ptr<Backend> side_cpu;
  size_t cpu_threads = 0;
  size_t all_threads = 0;  // What the CPU would have alone.
  std::string reason;      // For the main one. Empty unless the choice was left to Millrace.

  bool reads_in_place() const { return main->gpu() != nullptr && main->link() == nullptr; }
  // Each GPU gets `gpu_bytes` at most, and GPUs that are one card share its free memory equally.
  MemoryShares share_memory(std::optional<uint64_t> host_bytes, std::optional<uint64_t> gpu_bytes,
                            const Notice& notice) const;
  void use_cpu_alone(std::string why, const Cancellation& cancellation);
  // That, if the choice was left to Millrace and the main GPU has too little memory.
  void leave_gpus_that_are_too_small(const StoredModel& model, std::optional<uint64_t> host_bytes,
                                     const Cancellation& cancellation);
  // Closes those that a memory plan has left out, and returns the others.
  SideBackends keep_only(const Helpers& helpers);
  std::string description() const;
};

// Throws an Error for an unknown name, and for a named GPU that cannot be used.
Processors open_processors(const DeviceOptions& options, const Cancellation& cancellation);

}  // namespace millrace
