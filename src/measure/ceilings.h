#pragma once

#include <functional>

#include "base/cancellation.h"
#include "base/host_memory.h"
#include "base/thread_pool.h"
#include "compute/backend.h"
#include "measure/floor.h"

// What this machine allows. Each call is one short trial; callers interleave them with the work that they judge.
namespace millrace {

// Memory for trials, larger than any cache and really backed by pages.
HostMemory make_trial_memory(ThreadPool& pool);

// The best of several access patterns.
double measure_memory_bytes_per_second(ThreadPool& pool, const HostMemory& memory);

// Float32 multiply-adds count as two.
double measure_operations_per_second(ThreadPool& pool);

// One trial of each of those two, kept where it beats the best so far.
void raise_to_trial(Ceilings& best, ThreadPool& pool, const HostMemory& memory);

// The best of a few trials of what a backend computes with: its Link, or else that many threads. No drive is read.
Ceilings measure_ceilings(Backend& backend, size_t threads, const Cancellation& cancellation,
                          const std::function<void(double share_done)>& progress);

}  // namespace millrace
