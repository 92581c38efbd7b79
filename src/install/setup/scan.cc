#include "install/setup/scan.h"

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/formats/weight_map.h"

namespace millrace {

void ExtentGatherer::add(uint64_t offset, std::span<const std::byte> bytes, const Take& take) {
  buffer_.reserve(kMaxExtentBytes);
  while (!bytes.empty()) {
    const size_t extent = grid_.extents_of({shard_, offset, 1}).first;
    const ShardRange range = grid_.range_of(extent);
    const uint64_t left_bytes = range.offset + range.size_bytes - offset;
    const size_t count = std::min<uint64_t>(bytes.size(), left_bytes);
    std::copy_n(bytes.data(), count, buffer_.data() + (offset - round_down(range.offset, kPageBytes)));
    if (count == left_bytes) take(extent, range, buffer_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

Scan::Scan(const RemoteFile& file, bool is_whole, const ExtentGrid* grid, uint32_t shard, std::string_view hub_header)
    : undigested_bytes_(hub_header.size()) {
  if (is_whole) digester_.emplace(file).update(bytes_of(hub_header));
  if (grid != nullptr) gatherer_.emplace(*grid, shard);
}

void Scan::add(std::span<const std::byte> bytes) {
  const size_t skipped = std::min<uint64_t>(undigested_bytes_, bytes.size());
  undigested_bytes_ -= skipped;
  if (digester_) digester_->update(bytes.subspan(skipped));
  if (gatherer_) {
    keep_header(bytes);
    gatherer_->add(offset_, bytes, [this](size_t, const ShardRange& range, const HostMemory& buffer) {
      extent_checksums_.push_back(checksum_of(buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes)));
    });
  }
  offset_ += bytes.size();
}

void Scan::keep_header(std::span<const std::byte> bytes) {
  const auto fill_to = [&](uint64_t size_bytes) {
    const size_t count = std::min<uint64_t>(bytes.size(), size_bytes - std::min<uint64_t>(size_bytes, header_.size()));
    header_.insert(header_.end(), bytes.data(), bytes.data() + count);
    bytes = bytes.subspan(count);
  };
  uint64_t json_bytes = 0;
  fill_to(sizeof json_bytes);
  if (bytes.empty()) return;
  std::memcpy(&json_bytes, header_.data(), sizeof json_bytes);
  fill_to(sizeof json_bytes + std::min(json_bytes, kMaxHeaderBytes));
}

uint64_t Scan::header_checksum() const { return checksum_of(header_); }

}  // namespace millrace
