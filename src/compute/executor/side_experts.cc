#include "compute/executor/side_experts.h"

#include <algorithm>

#include "base/error.h"
#include "compute/executor/gpu_expert_cache.h"
#include "storage/checkpoint/layout.h"

namespace millrace {

SideExperts::SideExperts(const ModelConfig& config, SideWork& side, const StreamOptions& options,
                         const UsageCounts& earlier_runs)
    : side_(side),
      experts_per_layer_(config.moe.experts),
      expert_bytes_(expert_layout(config.moe).size_bytes),
      slot_bytes_(GpuExpertCache::bytes_per_slot(config)),
      gpu_of_layer_(config.layers()),
      gathered_(side.gpus() + 1) {
  std::vector<size_t> slots = options.side_gpu_cache_slots;
  slots.resize(side.gpus());
  for (const size_t count : slots) caches_.push_back({CachePolicy(config, 0, earlier_runs), count});
  // Each layer goes to the GPU that would then have the most slots for each of its layers. The main one is the last.
  slots.push_back(options.gpu_cache_slots);
  std::vector<size_t> layers(slots.size());
  for (size_t layer = config.dense_layers; layer < config.layers(); ++layer) {
    size_t best = side.gpus();
    for (size_t gpu = 0; gpu < side.gpus(); ++gpu) {
      if (slots[gpu] * (layers[best] + 1) > slots[best] * (layers[gpu] + 1)) best = gpu;
    }
    ++layers[best];
    if (best < side.gpus()) gpu_of_layer_[layer] = best;
  }
}

CachePolicy* SideExperts::cache_of(size_t layer) {
  return gpu_of_layer_[layer] ? &caches_[*gpu_of_layer_[layer]].policy : nullptr;
}

void SideExperts::limit_caches(std::span<const size_t> slots) {
  for (size_t gpu = 0; gpu < std::min(slots.size(), caches_.size()); ++gpu) {
    Cache& cache = caches_[gpu];
    if (std::exchange(cache.wanted_slots, slots[gpu]) == slots[gpu]) continue;
    cache.policy.resize(0);
    cache.slots.clear();
    cache.slabs.clear();
  }
}

void SideExperts::begin_pass() {
  for (size_t gpu = 0; gpu < caches_.size(); ++gpu) {
    Cache& cache = caches_[gpu];
    if (!cache.slabs.empty() || cache.wanted_slots == 0) continue;
    // Another program may have taken what the plan counted on, and a smaller cache is better than an error.
    const size_t slots =
        std::min<uint64_t>(cache.wanted_slots, side_.backend(gpu).link()->free_memory_bytes() / slot_bytes_);
    cache.slab_slots = side_.backend(gpu).gpu()->most_buffer_bytes() / slot_bytes_;
    std::vector<std::unique_ptr<Buffer>> slabs;
    for (size_t first = 0; first < slots; first += cache.slab_slots)
      slabs.push_back(side_.backend(gpu).allocate(std::min(cache.slab_slots, slots - first) * slot_bytes_));
    cache.slabs = std::move(slabs);
    cache.policy.resize(slots);
  }
}

void SideExperts::clear_caches() {
  std::ranges::fill(gathered_, Gathered());
  for (Cache& cache : caches_) {
    const size_t slots = cache.policy.slots();
    cache.policy.resize(0);
    cache.policy.resize(slots);
    cache.slots.clear();
  }
}

// A GPU does its jobs in order, so a slot can be given away as soon as its last use is in a job.
void SideExperts::add_for_gpu(size_t layer, const LandedExpert& landed, const ExpertOperands& operands) {
  const size_t gpu = gpu_of_layer_[layer].value_or(caches_.size());
  Cache& cache = caches_.at(gpu);
  const ExpertKey key{static_cast<uint32_t>(layer), landed.expert};
  const bool is_new = landed.data.buffer != nullptr;
  if (is_new) {
    const Admission admission = cache.policy.offer(key);
    require(admission.admitted, "a chosen expert is admitted");
    const size_t vacant =
        admission.evicted ? cache.slots.extract(index_of(*admission.evicted)).mapped() : cache.slots.size();
    cache.slots[index_of(key)] = vacant;
  }
  const size_t slot = cache.slots.at(index_of(key));
  std::byte* address = cache.slabs[slot / cache.slab_slots]->address() + slot % cache.slab_slots * slot_bytes_;
  add(gpu, {operands.work_of(landed.expert, address), landed.data, is_new ? address : nullptr},
      is_new && !landed.is_cached, operands.caps);
}

void SideExperts::add_for_cpu(const LandedExpert& landed, const ExpertOperands& operands) {
  const ExpertWork work = operands.work_of(landed.expert, landed.data.bytes.data());
  add(side_.cpu(), {work, landed.data}, !landed.is_cached, operands.caps);
  gathered_[side_.cpu()].job.cpu_seconds += cpu_seconds(work.output.count);
}

void SideExperts::add(size_t processor, Task task, bool holds_read_buffer, GluCaps caps) {
  Gathered& gathered = gathered_[processor];
  const size_t floats = task.work.output.count * task.work.output.width;
  if (gathered.floats + floats > side_.capacity_floats()) start_job(processor, caps);
  gathered.floats += floats;
  gathered.job.outputs.push_back(task.work.output);
  gathered.job.read_buffers += holds_read_buffer ? 1 : 0;
  gathered.tasks.push_back(std::move(task));
}

void SideExperts::start_job(size_t processor, GluCaps caps) {
  Gathered gathered = std::exchange(gathered_[processor], {});
  if (gathered.tasks.empty()) return;
  gathered.job.compute = [tasks = std::move(gathered.tasks), caps](Backend& backend, Rows input,
                                                                   std::span<const Rows> outputs) {
    std::vector<ExpertWork> work;
    for (const Task& task : tasks) {
      if (task.slot != nullptr) backend.upload(task.source.bytes, task.slot);
      work.push_back(task.work);
      work.back().output = outputs[work.size() - 1];
    }
    backend.run_experts(work, input, caps);
  };
  side_.start(processor, std::move(gathered.job));
}

void SideExperts::start_jobs(const ExpertOperands& operands) {
  for (size_t processor = 0; processor < gathered_.size(); ++processor) start_job(processor, operands.caps);
}

double SideExperts::cpu_seconds(size_t rows) const {
  return side_.rates().cpu_expert_seconds(static_cast<double>(expert_bytes_), rows);
}

double SideExperts::seconds_until_cpu_has_done(size_t rows) const {
  return side_.seconds_until_cpu_has_done(gathered_[side_.cpu()].job.cpu_seconds + cpu_seconds(rows));
}

}  // namespace millrace
