#include "compute/gpu_heap.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {
namespace {

uint64_t driver_bytes_for(uint64_t usable_bytes) {
  return round_up(usable_bytes + GpuHeap::kAlignmentBytes, GpuHeap::kDriverStepBytes);
}

}  // namespace

class GpuHeap::Piece final : public Buffer {
 public:
  Piece(GpuHeap& heap, size_t size_bytes) : heap_(heap), size_bytes_(size_bytes), start_(heap.take(size_bytes)) {}
  Piece(const Piece&) = delete;
  Piece& operator=(const Piece&) = delete;
  ~Piece() override {
    heap_.wait_for_work_();
    heap_.give_back(start_, size_bytes_);
  }

  std::byte* address() const override { return start_; }
  size_t size_bytes() const override { return size_bytes_; }

 private:
  GpuHeap& heap_;
  size_t size_bytes_;
  std::byte* start_;
};

std::unique_ptr<Buffer> GpuHeap::allocate(uint64_t size_bytes) { return std::make_unique<Piece>(*this, size_bytes); }

// States and pages come in many of one size. Slabs grow with the model, and end just short of a step of the driver's.
uint64_t GpuHeap::count_pieces_of_a_slab(uint64_t piece_bytes) const {
  constexpr uint64_t kCountsTried = 16;
  const uint64_t wanted_bytes = std::min(std::clamp(held_bytes_ / 16, kMiB, kMostSharedBytes), most_piece_bytes_);
  const uint64_t most = std::max<uint64_t>(wanted_bytes / piece_bytes, 1);
  const auto bytes_for_each = [&](uint64_t count) { return driver_bytes_for(count * piece_bytes) / count; };
  uint64_t best = most;
  for (uint64_t count = most - 1; count > 0 && most - count < kCountsTried; --count) {
    if (bytes_for_each(count) < bytes_for_each(best)) best = count;
  }
  return best;
}

GpuHeap::Slab& GpuHeap::add_slab(uint64_t piece_bytes) {
  if (piece_bytes > most_piece_bytes_) {
    fail("the GPU allocates at most {} at once, and {} is needed; lower --pass-rows, or use --device cpu",
         format_bytes(most_piece_bytes_), format_bytes(piece_bytes));
  }
  const uint64_t usable_bytes = count_pieces_of_a_slab(piece_bytes) * piece_bytes;
  std::unique_ptr<Buffer> memory = allocate_slab_(usable_bytes + kAlignmentBytes);
  const auto address = reinterpret_cast<uintptr_t>(memory->address());
  std::byte* start = memory->address() + (round_up(address, kAlignmentBytes) - address);
  held_bytes_ += driver_bytes_for(usable_bytes);
  return slabs_.emplace(start, Slab{std::move(memory), usable_bytes, {{start, usable_bytes}}}).first->second;
}

// From the smallest gap that fits.
std::byte* GpuHeap::take(uint64_t size_bytes) {
  size_bytes = aligned(size_bytes);
  Slab* chosen = nullptr;
  std::pair<std::byte*, uint64_t> gap(nullptr, UINT64_MAX);
  for (auto& [start, slab] : slabs_) {
    for (const auto& other : slab.gaps) {
      if (other.second < size_bytes || other.second >= gap.second) continue;
      chosen = &slab;
      gap = other;
    }
  }
  if (chosen == nullptr) {
    chosen = &add_slab(size_bytes);
    gap = *chosen->gaps.begin();
  }
  chosen->gaps.erase(gap.first);
  if (gap.second > size_bytes) chosen->gaps.emplace(gap.first + size_bytes, gap.second - size_bytes);
  taken_bytes_ += size_bytes;
  return gap.first;
}

void GpuHeap::give_back(std::byte* start, uint64_t size_bytes) {
  size_bytes = aligned(size_bytes);
  taken_bytes_ -= size_bytes;
  const auto slab = slabs_.lower_bound(start);
  auto& gaps = slab->second.gaps;
  if (const auto after = gaps.extract(start + size_bytes)) size_bytes += after.mapped();
  auto gap = gaps.emplace(start, size_bytes).first;
  if (gap != gaps.begin() && std::prev(gap)->first + std::prev(gap)->second == start) {
    gap = std::prev(gaps.erase(gap));
    gap->second += size_bytes;
  }
  if (gap->second < slab->second.usable_bytes) return;
  held_bytes_ -= driver_bytes_for(gap->second);
  slabs_.erase(slab);
}

const Buffer& GpuHeap::slab_of(const void* address) const {
  const auto slab = slabs_.lower_bound(address);
  require(slab != slabs_.end() &&
              std::less<>()(address, static_cast<const std::byte*>(slab->first) + slab->second.usable_bytes),
          "an address is the GPU's own");
  return *slab->second.memory;
}

}  // namespace millrace
