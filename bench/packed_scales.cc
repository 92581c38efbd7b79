// How much smaller packed scales make experts of the released shape, and what expanding them costs.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "benchmarks.h"
#include "storage/formats/extents.h"
#include "storage/formats/scale_codec.h"

namespace millrace {
namespace {

constexpr size_t kExperts = 32;  // Too large for a processor's caches, which experts fresh from a drive miss too.
constexpr size_t kTrials = 5;
constexpr uint64_t kHeaderBytes = 1000;
constexpr double kArrivingBytesPerSecond = 33e9;
constexpr uint8_t kUsualScale = 120;

// The chances of a scale that is one less than the usual one, one more, or any byte.
struct ScaleMix {
  std::string_view name;
  double lower = 0;
  double higher = 0;
  double any = 0;

  uint8_t draw(Random& random) const {
    const double chance = random.uniform();
    if (chance < lower) return kUsualScale - 1;
    if (chance < lower + higher) return kUsualScale + 1;
    return chance < lower + higher + any ? static_cast<uint8_t>(random.next()) : kUsualScale;
  }
};

// Each has the released scales' entropy, 0.7 bits.
constexpr std::array kMixes = {ScaleMix{"two values", 0.19}, ScaleMix{"three values", 1.0 / 15, 1.0 / 15},
                               ScaleMix{"outliers", 0, 0, 0.052}};

Catalogue one_layer_of_experts(uint64_t expert_bytes) {
  Catalogue catalogue;
  catalogue.shards = {{"experts", kHeaderBytes + kExperts * expert_bytes}};
  catalogue.experts.resize(1);
  for (size_t expert = 0; expert < kExperts; ++expert) {
    catalogue.experts[0].push_back({0, kHeaderBytes + expert * expert_bytes, expert_bytes});
  }
  return catalogue;
}

// A shard in memory.
class Experts {
 public:
  // Returns the scales' entropy in bits.
  double draw_scales(const ScaleMix& mix) {
    Random random(1);
    std::memset(shard_.data(), 0x5a, shard_.size_bytes());
    std::array<double, 256> counts{};
    double total = 0;
    for (const ShardRange& expert : catalogue_.experts[0]) {
      for (const ExpertMatrixLayout& matrix : {layout_.gate, layout_.down, layout_.up}) {
        const size_t count = matrix.rows * matrix.columns / kColumnsPerScale;
        for (std::byte& scale : shard_.bytes().subspan(expert.offset + matrix.scales_offset, count)) {
          scale = std::byte{mix.draw(random)};
          ++counts[static_cast<size_t>(scale)];
        }
        total += static_cast<double>(count);
      }
    }
    double bits = 0;
    for (const double count : counts) bits -= count > 0 ? count / total * std::log2(count / total) : 0;
    return bits;
  }

  // Packs the scales in place. Returns the share of the experts' disk pages that this saves.
  double pack() {
    uint64_t plain_bytes = 0;
    uint64_t stored_bytes = 0;
    grid_.for_each([&](size_t extent, const ShardRange& range) {
      const ShardSegment& segment = grid_.segment_of(extent);
      if (segment.kind != ShardSegment::Kind::kExpert) return;
      const uint32_t size_bytes = packed_bytes_[extent] =
          pack_scales(bytes_in(range), scales_within(layout_, range.offset - segment.range.offset, range.size_bytes));
      plain_bytes += paged_bytes(range);
      stored_bytes += paged_bytes({0, range.offset, size_bytes > 0 ? size_bytes : range.size_bytes});
    });
    return 1 - ratio(stored_bytes, plain_bytes);
  }

  // The work that follows a read. Returns the sum of the checksums, and keeps the best time in `least_seconds`.
  uint64_t expand_and_check(double& least_seconds) {
    const Stopwatch stopwatch;
    uint64_t sum = 0;
    grid_.for_each([&](size_t extent, const ShardRange& range) {
      if (const uint32_t size_bytes = std::exchange(packed_bytes_[extent], 0); size_bytes > 0) {
        require(expand_scales(bytes_in(range), size_bytes), "packed scales expand");
      }
      sum += checksum_of(bytes_in(range));
    });
    least_seconds = std::min(least_seconds, stopwatch.seconds());
    return sum;
  }

  uint64_t size_bytes() const { return kExperts * layout_.size_bytes; }

 private:
  std::span<std::byte> bytes_in(const ShardRange& range) const {
    return shard_.bytes().subspan(range.offset, range.size_bytes);
  }

  ExpertLayout layout_ = expert_layout(released_config().moe);
  Catalogue catalogue_ = one_layer_of_experts(layout_.size_bytes);
  ExtentGrid grid_{catalogue_};
  HostMemory shard_{catalogue_.shards[0].size_bytes};
  std::vector<uint32_t> packed_bytes_ = std::vector<uint32_t>(grid_.size());
};

}  // namespace

void report_packed_scales() {
  fmt::print("Generated scales in {} experts of the released shape, and the cores busy when {} of them arrive\n",
             kExperts, format_rate(kArrivingBytesPerSecond));
  Experts experts;
  const double cores_per_second = kArrivingBytesPerSecond / static_cast<double>(experts.size_bytes());
  for (const ScaleMix& mix : kMixes) {
    const double entropy_bits = experts.draw_scales(mix);
    double saved = 0;
    double plain_seconds = std::numeric_limits<double>::infinity();
    double packed_seconds = plain_seconds;
    for (size_t trial = 0; trial < kTrials; ++trial) {
      const uint64_t right = experts.expand_and_check(plain_seconds);
      saved = experts.pack();
      require(experts.expand_and_check(packed_seconds) == right, "expanded scales are the drawn ones");
    }
    fmt::print("  {}, {:.2f} bits a scale: {:.2f}% smaller; {:.2f} cores to check, {:.2f} to expand and check\n",
               mix.name, entropy_bits, 100 * saved, plain_seconds * cores_per_second,
               packed_seconds * cores_per_second);
  }
}

}  // namespace millrace
