// What the hardware can do at most, and from that the least time that a pass can take.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <span>

#include "base/cancellation.h"
#include "base/host_memory.h"
#include "base/threads.h"
#include "compute/backend.h"
#include "engine/processors.h"
#include "storage/checkpoint/catalogue.h"

namespace millrace {

struct Ceilings {
  double read_bytes_per_second = 0;
  double memory_bytes_per_second = 0;
  double operations_per_second = 0;
  double link_bytes_per_second = 0;  // Uploads to a backend with a Link; 0 for any other.
  // Of a CPU that helps a GPU; 0 without one.
  double cpu_memory_bytes_per_second = 0;
  double cpu_operations_per_second = 0;
};

// What passes cannot avoid. Only products with weights and with the latent cache count, so the floor errs low.
struct PassWork {
  double read_bytes = 0;
  double multiplied_bytes = 0;
  double operations = 0;
  double uploaded_bytes = 0;  // All that is on no GPU, also what a CPU that helps may multiply in its place.
};

// The trunk's matrices in the form in which they are stored. A pass multiplies each once.
uint64_t multiplied_trunk_bytes(const Catalogue& catalogue);

// For passes that each make one row of logits, over `rows` consecutive positions that follow `context` others, using
// `expert_bytes` of experts in all. Without `trunk_bytes`, from multiplied_trunk_bytes(), the trunk is BF16. Every
// expert counts as read and nothing as uploaded: the caller knows what caches save and what of the trunk streams.
PassWork pass_work(const ModelConfig& config, size_t passes, size_t context, size_t rows, double expert_bytes,
                   std::optional<uint64_t> trunk_bytes = std::nullopt);

struct Floor {
  double read_seconds = 0;
  double memory_seconds = 0;
  double arithmetic_seconds = 0;
  double link_seconds = 0;  // With the best division of those bytes between the link and a CPU that helps.

  double compute_seconds() const { return std::max(memory_seconds, arithmetic_seconds); }
  // What sets it: "drives", "link", "memory" or "arithmetic".
  const char* limit() const;
  double seconds() const { return std::max({read_seconds, link_seconds, compute_seconds()}); }
};

Floor floor_of(const PassWork& work, const Ceilings& ceilings);

inline double sum_of(std::span<const double> rates) { return std::accumulate(rates.begin(), rates.end(), 0.0); }

// What this machine allows. Each call is one short trial; callers interleave them with the work that they judge.

// Memory for trials, larger than any cache and really backed by pages.
HostMemory make_trial_memory(ThreadPool& pool);

// The best of several access patterns.
double measure_memory_bytes_per_second(ThreadPool& pool, const HostMemory& memory);

// Float32 multiply-adds count as two.
double measure_operations_per_second(ThreadPool& pool);

// One trial of each of those two, kept where it beats the best so far.
void raise_to_trial(Ceilings& best, ThreadPool& pool, const HostMemory& memory);

// The best of a few trials of each processor. No drive is read.
Ceilings measure_ceilings(const Processors& processors, const Cancellation& cancellation,
                          const std::function<void(double share_done)>& progress);

}  // namespace millrace
