#include "compute/executor/gpu_expert_cache.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/units.h"
#include "storage/checkpoint/layout.h"

namespace millrace {
namespace {

constexpr uint64_t kSlotAlignmentBytes = 256;
// A slab is a small part of the cache, but large enough that the allocator's rounding wastes little.
constexpr size_t kSlabsPerCache = 32;
constexpr size_t kMaxSlabSlots = 32;

Rows as_rows(std::byte* address, uint64_t size_bytes) {
  const size_t floats = size_bytes / sizeof(float);
  const size_t width = std::gcd(floats, size_t{4096});
  return Rows::dense(address, floats / width, width);
}

}  // namespace

GpuExpertCache::GpuExpertCache(const ModelConfig& config, Backend& backend, size_t buffers, size_t most_slots,
                               const UsageCounts& earlier_runs)
    : backend_(backend),
      experts_per_layer_(config.moe.experts),
      slot_bytes_(bytes_per_slot(config)),
      buffers_(buffers),
      most_slots_(most_slots),
      slab_slots_(std::clamp<size_t>(most_slots / kSlabsPerCache, 1, kMaxSlabSlots)),
      policy_(config, 0, earlier_runs),
      slot_numbers_(config.layers() * config.moe.experts) {
  require(buffers > 0, "experts have a way onto the GPU");
  add_slab(buffers);
  grow_to(most_slots);
}

uint64_t GpuExpertCache::bytes_per_slot(const ModelConfig& config) {
  return round_up(expert_layout(config.moe).size_bytes, kSlotAlignmentBytes);
}

GpuExpertCache::FreeSlot GpuExpertCache::take_slot() {
  require(!free_.empty(), "a slot is free");
  FreeSlot free = std::move(free_.front());
  free_.pop_front();
  return free;
}

std::optional<GpuExpertCache::Evicted> GpuExpertCache::keep(ExpertKey key, uint32_t slot) {
  const Admission admission = policy_.offer(key);
  require(admission.admitted, "a chosen expert is admitted");
  place(key, slot);
  return admission.evicted ? std::optional(remove(*admission.evicted)) : std::nullopt;
}

void GpuExpertCache::place(ExpertKey key, uint32_t slot) {
  slots_[slot].kept = key;
  slot_numbers_[index_of(key)] = slot;
}

GpuExpertCache::Evicted GpuExpertCache::remove(ExpertKey key) {
  slots_[slot_of(key)].kept.reset();
  return {key, slot_of(key)};
}

void GpuExpertCache::reclaim() {
  free_.clear();
  for (uint32_t slot = 0; slot < slots_.size(); ++slot) {
    if (!slots_[slot].kept) free_.push_back({slot});
  }
}

size_t GpuExpertCache::in_whole_slabs(size_t slots) const {
  return slots >= most_slots_ ? most_slots_ : round_down(slots, slab_slots_);
}

std::vector<GpuExpertCache::Evicted> GpuExpertCache::evict_to(size_t slots) {
  std::vector<Evicted> evicted;
  for (const ExpertKey key : policy_.resize(std::min(policy_.slots(), in_whole_slabs(slots))))
    evicted.push_back(remove(key));
  return evicted;
}

void GpuExpertCache::release_slabs() {
  if (allocated_cache_slots() == policy_.slots()) return;
  const size_t staying = buffers_ + policy_.slots();
  uint32_t vacant = 0;
  for (const Slot& leaving : std::span(slots_).subspan(staying)) {
    if (!leaving.kept) continue;
    while (slots_[vacant].kept) ++vacant;
    backend_.copy(as_rows(leaving.address, slot_bytes_), as_rows(address(vacant), slot_bytes_));
    place(remove(*leaving.kept).key, vacant);
  }
  backend_.finish();
  while (slots_.size() > staying) {
    slots_.resize(slots_.size() - slabs_.back()->size_bytes() / slot_bytes_);
    slabs_.pop_back();
  }
  reclaim();
}

void GpuExpertCache::grow_to(size_t slots) {
  const size_t wanted = in_whole_slabs(slots);
  while (allocated_cache_slots() < wanted) {
    const size_t more = std::min(slab_slots_, wanted - allocated_cache_slots());
    // Another program may have taken what the plan counted on, and a smaller cache is better than an error.
    if (backend_.link()->free_memory_bytes() < more * slot_bytes_) break;
    add_slab(more);
  }
  policy_.resize(std::max(policy_.slots(), std::min(wanted, allocated_cache_slots())));
}

void GpuExpertCache::add_slab(size_t slots) {
  std::byte* first = slabs_.emplace_back(backend_.allocate(slots * slot_bytes_))->address();
  // Its zeroing may only be queued.
  const Fence zeroed = backend_.link()->mark_operations();
  for (size_t index = 0; index < slots; ++index) {
    free_.push_back({static_cast<uint32_t>(slots_.size()), zeroed});
    slots_.push_back({first + index * slot_bytes_});
  }
}

}  // namespace millrace
