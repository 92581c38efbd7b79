#include "storage/formats/extents.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "base/checksum.h"
#include "base/error.h"
#include "storage/formats/scale_codec.h"
#include "storage/formats/weight_map.h"

namespace millrace {
namespace {

// With this many, any 16 experts load four drives evenly to about 2%.
constexpr uint64_t kLeastExtentsPerExpert = 32;

bool lies_before(const ShardRange& left, const ShardRange& right) {
  return std::tie(left.shard, left.offset) < std::tie(right.shard, right.offset);
}

std::vector<ShardSegment> weights_in_file_order(const Catalogue& catalogue) {
  std::vector<ShardSegment> weights;
  weights.reserve(catalogue.trunk.size());
  for (const auto& [name, tensor] : catalogue.trunk) weights.push_back({tensor.range, ShardSegment::Kind::kTrunk});
  for (uint32_t layer = 0; layer < catalogue.experts.size(); ++layer) {
    for (uint32_t expert = 0; expert < catalogue.experts[layer].size(); ++expert) {
      weights.push_back({catalogue.experts[layer][expert], ShardSegment::Kind::kExpert, layer, expert});
    }
  }
  std::erase_if(weights, [](const ShardSegment& weight) { return weight.range.size_bytes == 0; });
  std::sort(weights.begin(), weights.end(),
            [](const ShardSegment& left, const ShardSegment& right) { return lies_before(left.range, right.range); });
  return weights;
}

}  // namespace

uint64_t extent_bytes_for(const Catalogue& catalogue) {
  for (const auto& layer : catalogue.experts) {
    if (layer.empty()) continue;
    return std::clamp<uint64_t>(std::bit_floor(layer.front().size_bytes / kLeastExtentsPerExpert), kPageBytes,
                                kMaxExtentBytes);
  }
  return kMaxExtentBytes;
}

ExtentGrid::ExtentGrid(const Catalogue& catalogue, uint64_t extent_bytes) : extent_bytes_(extent_bytes) {
  const std::vector<ShardSegment> weights = weights_in_file_order(catalogue);
  auto weight = weights.begin();
  for (uint32_t shard = 0; shard < catalogue.shards.size(); ++shard) {
    const uint64_t shard_bytes = catalogue.shards[shard].size_bytes;
    const size_t first = size();
    uint64_t offset = 0;
    for (; weight != weights.end() && weight->range.shard == shard; ++weight) {
      const ShardRange& range = weight->range;
      if (range.offset < offset || range.offset > shard_bytes || range.size_bytes > shard_bytes - range.offset) {
        fail("the weights of {} overlap or pass its end; download it again", quote(catalogue.shards[shard].file_name));
      }
      append({{shard, offset, range.offset - offset}});
      append(*weight);
      offset = range.offset + range.size_bytes;
    }
    if (offset > 0) append({{shard, offset, shard_bytes - offset}});
    shards_.push_back({first, size()});
  }
  require(weight == weights.end(), "every weight lies in a shard");
}

void ExtentGrid::append(ShardSegment segment) {
  if (segment.range.size_bytes == 0) return;
  segment.extents = {size(), size() + divide_up(paged_bytes(segment.range), extent_bytes_)};
  total_bytes_ += paged_bytes(segment.range);
  segments_.push_back(segment);
}

IndexRange ExtentGrid::extents_of(const ShardRange& range) const {
  if (range.size_bytes == 0) return {};
  const auto after = std::partition_point(segments_.begin(), segments_.end(), [&](const ShardSegment& segment) {
    return !lies_before(range, segment.range);
  });
  require(after != segments_.begin(), "a range lies in a shard with weights");
  const ShardSegment& segment = *std::prev(after);
  const uint64_t end = range.offset + range.size_bytes;
  require(segment.range.shard == range.shard && end <= segment.range.offset + segment.range.size_bytes,
          "a range lies within one weight");
  const uint64_t origin = round_down(segment.range.offset, kPageBytes);
  return {segment.extents.first + (range.offset - origin) / extent_bytes_,
          segment.extents.first + divide_up(end - origin, extent_bytes_)};
}

const ShardSegment& ExtentGrid::segment_of(size_t extent) const {
  require(extent < size(), "an extent exists");
  return *std::partition_point(segments_.begin(), segments_.end(),
                               [&](const ShardSegment& segment) { return segment.extents.end <= extent; });
}

ShardRange ExtentGrid::range_of(const ShardSegment& segment, size_t extent) const {
  const ShardRange& whole = segment.range;
  const uint64_t cut = round_down(whole.offset, kPageBytes) + (extent - segment.extents.first) * extent_bytes_;
  const uint64_t offset = std::max(cut, whole.offset);
  return {whole.shard, offset, std::min(cut + extent_bytes_, whole.offset + whole.size_bytes) - offset};
}

std::string name_of(const ShardSegment& segment, const Catalogue& catalogue) {
  if (segment.kind == ShardSegment::Kind::kExpert)
    return fmt::format("expert {} of layer {}", segment.expert, segment.layer);
  for (const auto& [name, tensor] : catalogue.trunk) {
    if (tensor.range.shard == segment.range.shard && tensor.range.offset == segment.range.offset) {
      return "tensor " + quote(name);
    }
  }
  return fmt::format("{} of {}", segment.range.offset == 0 ? "the header" : "a part",
                     quote(catalogue.shards[segment.range.shard].file_name));
}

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
