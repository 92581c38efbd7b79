#include "compute/cuda/staging_ring.h"

#include <algorithm>

#include "base/system.h"

namespace millrace::cuda {
namespace {

// One core copies at a fraction of the link's rate.
constexpr size_t kMostCopyingCores = 4;
constexpr size_t kCopyTaskBytes = 256 * kKiB;

}  // namespace

StagingRing::StagingRing() : cores_(std::min(kMostCopyingCores, usable_cores())) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, kSlots * kSlotBytes, cudaHostAllocDefault), "pin the host's memory");
  memory_.reset(static_cast<std::byte*>(memory));
  std::ranges::generate(carried_, make_event);
}

void StagingRing::wait_for(size_t slot) const { check(cudaEventSynchronize(carried_[slot].get()), "copy"); }

void StagingRing::start_copy(const std::byte* from, std::byte* to, size_t size_bytes, size_t slot,
                             cudaStream_t stream) const {
  check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, stream), "copy");
  check(cudaEventRecord(carried_[slot].get(), stream), "order its work");
}

void StagingRing::upload(std::span<const std::byte> host, std::byte* destination, cudaStream_t stream) {
  for (size_t offset = 0; offset < host.size(); offset += kSlotBytes) {
    const size_t size_bytes = std::min(kSlotBytes, host.size() - offset);
    const size_t slot = next_slot_++ % kSlots;
    wait_for(slot);
    copy_in_parallel(cores_, host.subspan(offset, size_bytes), address_of(slot), kCopyTaskBytes);
    start_copy(address_of(slot), destination + offset, size_bytes, slot, stream);
  }
}

void StagingRing::download(const std::byte* source, std::span<std::byte> host, cudaStream_t stream) {
  const size_t pieces = divide_up(host.size(), kSlotBytes);
  const auto bytes_of_piece = [&](size_t piece) { return std::min(kSlotBytes, host.size() - piece * kSlotBytes); };
  const auto slot_of = [&](size_t piece) { return (next_slot_ + piece) % kSlots; };
  size_t started = 0;
  for (size_t piece = 0; piece < pieces; ++piece) {
    for (; started < std::min(pieces, piece + kSlots); ++started) {
      wait_for(slot_of(started));
      start_copy(source + started * kSlotBytes, address_of(slot_of(started)), bytes_of_piece(started), slot_of(started),
                 stream);
    }
    wait_for(slot_of(piece));
    copy_in_parallel(cores_, {address_of(slot_of(piece)), bytes_of_piece(piece)}, host.data() + piece * kSlotBytes,
                     kCopyTaskBytes);
  }
}

}  // namespace millrace::cuda
