#include "storage/formats/extent_io.h"

#include "base/checksum.h"
#include "base/error.h"
#include "storage/formats/scale_codec.h"
#include "storage/formats/weight_map.h"

namespace millrace {

HostMemory make_extent_buffer() { return HostMemory(kMaxExtentBytes); }

std::span<const std::byte> read_extent(const File& file, uint64_t offset, uint64_t size_bytes,
                                       const HostMemory& buffer) {
  const uint64_t lead_bytes = offset % kPageBytes;
  const uint64_t whole_bytes = round_up(lead_bytes + size_bytes, kPageBytes);
  require(whole_bytes <= buffer.size_bytes(), "an extent fits its buffer");
  const std::span<std::byte> bytes = buffer.bytes().subspan(lead_bytes, size_bytes);
  if (file.source() != nullptr) {
    file.read_at(offset, bytes);
    return bytes;
  }
  file.read_at_least(offset - lead_bytes, buffer.bytes().first(whole_bytes), lead_bytes + size_bytes);
  if (!file.bypasses_cache()) file.drop_cached(offset - lead_bytes, whole_bytes);
  return bytes;
}

std::optional<uint64_t> try_checksum(const File& file, uint64_t offset, uint64_t size_bytes, const HostMemory& buffer,
                                     uint32_t packed_bytes) {
  try {
    read_extent(file, offset, packed_bytes > 0 ? packed_bytes : size_bytes, buffer);
    const std::span<std::byte> bytes = buffer.bytes().subspan(offset % kPageBytes, size_bytes);
    if (packed_bytes > 0 && !expand_scales(bytes, packed_bytes)) return std::nullopt;
    return checksum_of(bytes);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void WriteOrder::take_turn(size_t turn, const std::function<void()>& write) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return next_turn_ == turn || has_given_up_; });
  if (has_given_up_) return;
  write();
  ++next_turn_;
  changed_.notify_all();
}

void WriteOrder::give_up() {
  const std::lock_guard lock(mutex_);
  has_given_up_ = true;
  changed_.notify_all();
}

BulkWorkers::BulkWorkers(uint64_t total_bytes, ByteProgress progress, size_t threads)
    : total_bytes_(total_bytes), progress_(std::move(progress)), pool_(threads) {
  for (size_t worker = 0; worker < pool_.size(); ++worker) buffers_.push_back(make_extent_buffer());
}

void BulkWorkers::for_each(IndexRange indices, const Task& task) {
  pool_.for_each(indices.size(), [&](size_t index, size_t worker) {
    done_bytes_ += task(indices.first + index, buffers_[worker]);
    if (worker == 0 && progress_) progress_(done_bytes_, total_bytes_);
  });
  if (progress_) progress_(done_bytes_, total_bytes_);
}

}  // namespace millrace
