// The routed experts that side processors compute, and the caches of the further GPUs.
#pragma once

#include <deque>
#include <unordered_map>

#include "compute/executor/expert_supply.h"
#include "compute/executor/side_work.h"

namespace millrace {

// Each GPU caches the experts of layers of its own, in proportion to its room, so no two hold the same expert.
class SideExperts {
 public:
  SideExperts(const ModelConfig& config, SideWork& side, const StreamOptions& options, const UsageCounts& earlier_runs);

  // Null if the layer is the main GPU's.
  CachePolicy* cache_of(size_t layer);
  // Between passes. A cache whose size changes starts empty, and gets its memory in begin_pass().
  void limit_caches(std::span<const size_t> slots);
  void begin_pass();
  // After a failure, which may have left a slot without its expert.
  void clear_caches();

  // Gathers experts into a job for each processor. `landed` has no bytes if the layer's cache holds it.
  void add_for_gpu(size_t layer, const LandedExpert& landed, const ExpertOperands& operands);
  void add_for_cpu(const LandedExpert& landed, const ExpertOperands& operands);
  void start_jobs(const ExpertOperands& operands);
  // Of an expert with this many rows, if it were added now.
  double seconds_until_cpu_has_done(size_t rows) const;

 private:
  struct Cache {
    CachePolicy policy;
    size_t wanted_slots = 0;
    std::vector<std::unique_ptr<Buffer>> slabs;
    size_t slab_slots = 0;
    std::unordered_map<size_t, size_t> slots;  // By index_of().
  };

  struct Task {
    ExpertWork work;
    Landed source;
    std::byte* slot = nullptr;  // Where a GPU uploads the source to.
  };

  struct Gathered {
    SideWork::Job job;
    std::vector<Task> tasks;
    size_t floats = 0;
  };

  size_t index_of(ExpertKey key) const { return key.layer * experts_per_layer_ + key.expert; }
  double cpu_seconds(size_t rows) const;
  void add(size_t processor, Task task, bool holds_read_buffer, GluCaps caps);
  void start_job(size_t processor, GluCaps caps);

  SideWork& side_;
  size_t experts_per_layer_;
  uint64_t expert_bytes_;
  uint64_t slot_bytes_;
  std::deque<Cache> caches_;
  std::vector<std::optional<size_t>> gpu_of_layer_;
  std::vector<Gathered> gathered_;  // By processor.
};

}  // namespace millrace
