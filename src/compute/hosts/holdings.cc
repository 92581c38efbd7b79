#include "compute/hosts/holdings.h"

#include "base/checksum.h"
#include "storage/inventory/inventory.h"
#include "storage/reading/downloading_map.h"
#include "storage/reading/range_reader.h"

namespace millrace {
namespace {

constexpr uint64_t kMostWhollyReadBytes = kGiB;
constexpr uint64_t kSampledTensorBytes = 64 * kKiB;
constexpr size_t kSamplesInFlight = 4;

uint64_t checksum_of_list(const std::vector<uint64_t>& list) { return checksum_of(std::as_bytes(std::span(list))); }

// As shipped, so that packs make no difference.
uint64_t mark_trunk(const StoredModel& model, bool reads_all, ReadScheduler& scheduler) {
  const ModelConfig& config = model.config;
  std::vector<NamedRange> ranges;
  for (const auto& [name, tensor] : model.inventory->manifest.catalogue.trunk) {
    ShardRange& range = ranges.emplace_back(NamedRange{tensor.range, name}).range;
    if (!reads_all) range.size_bytes = std::min(range.size_bytes, kSampledTensorBytes);
  }
  std::vector<uint64_t> marks(ranges.size());
  std::vector<std::byte> tensor;
  RangeReader(scheduler).read(ranges, [&](size_t index, uint64_t offset, std::span<const std::byte> bytes) {
    tensor.resize(offset);
    tensor.insert(tensor.end(), bytes.begin(), bytes.end());
    if (tensor.size() == ranges[index].range.size_bytes) marks[index] = checksum_of(tensor);
  });
  marks.push_back(checksum_of(
      bytes_of(fmt::format("{} {} {} {} {} {} {}", config.layers(), config.moe.experts, config.moe.experts_per_token,
                           config.moe.latent_width, config.moe.inner_width, config.gate_cap, config.up_cap))));
  return checksum_of_list(marks);
}

}  // namespace

Holdings Holdings::of(const StoredModel& model, std::optional<uint64_t> share_mark, const Cancellation& cancellation) {
  const ModelConfig& config = model.config;
  const size_t count = config.layers() * config.moe.experts;
  const uint64_t expert_bytes = expert_layout(config.moe).size_bytes;
  const size_t sample_step = divide_up(count * expert_bytes, kMostWhollyReadBytes) | 1;
  const BufferPool buffers(ReadScheduler::buffer_bytes_for(expert_bytes));
  ReadScheduler scheduler(*model.map, make_drives(*model.map), cancellation);
  const bool is_small = sample_step == 1 && config.vocab_size * config.hidden_width < kMostWhollyReadBytes / 16;
  Holdings holdings{share_mark ? *share_mark : mark_trunk(model, is_small, scheduler), std::vector<Possession>(count),
                    std::vector<uint64_t>(count), std::vector<uint64_t>(count)};

  std::deque<std::pair<size_t, std::shared_ptr<Fetch>>> samples;
  const auto finish_all_but = [&](size_t most) {
    for (; samples.size() > most; samples.pop_front())
      holdings.sampled_checksums[samples.front().first] = checksum_of(scheduler.finish(samples.front().second).bytes);
  };
  for (size_t index = config.dense_layers * config.moe.experts; index < count; ++index) {
    const ShardRange& range = model.catalogue.experts[index / config.moe.experts][index % config.moe.experts];
    const std::vector<Extent> extents = model.map->extents_of(range);
    if (extents[0].homes.empty() || model.map->drives()[extents[0].homes[0].drive].kind == DriveKind::kHub) continue;
    holdings.experts[index] = Possession::kOnDisk;
    std::vector<uint64_t> recorded;
    for (const Extent& extent : extents) {
      if (extent.checksum) recorded.push_back(*extent.checksum);
    }
    if (recorded.size() == extents.size()) holdings.recorded_checksums[index] = checksum_of_list(recorded);
    if (index % sample_step != 0) continue;
    samples.emplace_back(index, scheduler.start(range, "an expert", buffers));
    finish_all_but(kSamplesInFlight);
  }
  finish_all_but(0);
  return holdings;
}

Holdings Holdings::take_from(Received& message) {
  return {message.take<uint64_t>(), message.take_copy<std::vector<Possession>>(),
          message.take_copy<std::vector<uint64_t>>(), message.take_copy<std::vector<uint64_t>>()};
}

void Holdings::put_into(Message& message) const {
  message.put(trunk_mark).put_list(experts).put_list(recorded_checksums).put_list(sampled_checksums);
}

std::string Holdings::difference_from(const Holdings& other, const MoeConfig& moe) const {
  if (other.trunk_mark != trunk_mark || other.experts.size() != experts.size()) return "its config or its trunk";
  for (const auto list : {&Holdings::recorded_checksums, &Holdings::sampled_checksums}) {
    for (size_t index = 0; index < experts.size(); ++index) {
      const auto [own, theirs] = std::pair((this->*list)[index], (other.*list)[index]);
      if (own != theirs && own != 0 && theirs != 0)
        return fmt::format("expert {} of layer {}", index % moe.experts, index / moe.experts);
    }
  }
  return "";
}

}  // namespace millrace
