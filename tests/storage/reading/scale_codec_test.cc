#include "storage/formats/scale_codec.h"

#include <cstring>

#include "base/random.h"
#include "rig.h"

namespace millrace {
namespace {

std::span<std::byte> writable(std::string& bytes) { return std::as_writable_bytes(std::span(bytes)); }

// Scales within `spread` values of their row's own base, but for one in `one_in` that is any byte.
std::string extent_with(const ScaleRun& run, size_t tail_bytes, uint64_t spread, uint64_t one_in, Random& random) {
  std::string extent = random_bytes(run.offset + run.count + tail_bytes, random.next());
  uint64_t base = random.below(257 - spread);
  for (size_t index = 0; index < run.count; ++index) {
    if ((run.first_column + index) % run.row_scales == 0) base = random.below(257 - spread);
    extent[run.offset + index] =
        static_cast<char>(random.below(one_in) == 0 ? random.next() : base + random.below(spread));
  }
  return extent;
}

ScaleRun any_run(Random& random) {
  const auto below = [&](uint64_t bound) { return static_cast<uint32_t>(random.below(bound)); };
  const uint32_t row_scales = 1 + below(130);
  return {below(3) * below(100), below(3000), row_scales, below(row_scales)};
}

TEST(ScaleCodec, AnyScalesComeBack) {
  size_t packed = 0;
  constexpr size_t kSeeds = 3000;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const ScaleRun run = any_run(random);
    const std::string original = extent_with(run, random.below(3) * random.below(100), uint64_t{1} << random.below(7),
                                             uint64_t{2} << random.below(11), random);
    std::string extent = original;
    if (const uint32_t size_bytes = pack_scales(writable(extent), run); size_bytes > 0) {
      ++packed;
      ASSERT_LT(size_bytes, original.size()) << seed;
      std::fill(extent.begin() + size_bytes, extent.end(), '?');
      ASSERT_TRUE(expand_scales(writable(extent), size_bytes)) << seed;
    }
    ASSERT_TRUE(extent == original) << seed;
  }
  EXPECT_GT(packed, kSeeds / 2);
  EXPECT_LT(packed, kSeeds);
}

TEST(ScaleCodec, TakesTheFewestBitsThatServe) {
  constexpr uint32_t kRows = 100;
  constexpr ScaleRun kRun = {0, kRows * 112, 112, 0};
  constexpr uint32_t kTrailerBytes = 20;
  Random random(1);
  for (const uint32_t bits : {1, 2, 4}) {
    std::string extent = extent_with(kRun, 0, 1U << bits, 1'000'000'000, random);
    EXPECT_EQ(pack_scales(writable(extent), kRun), kRows + kRun.count * bits / 8 + kTrailerBytes) << bits;
  }
  std::string noise = random_bytes(kRun.count);
  EXPECT_EQ(pack_scales(writable(noise), kRun), 0U);
}

TEST(ScaleCodec, WritesTheDocumentedBytes) {
  // Half a row of 7, then a row of 9 with one 10, and a last scale that only an exception can hold.
  std::string extent = "<" + std::string(100, 7) + std::string(200, 9) + ">";
  extent[1 + 101] = 10;
  extent[1 + 299] = '\xff';
  std::string fields(38, 0);
  fields[101 % 38] = 1 << (101 / 38);
  const std::array<uint32_t, 5> trailer = {1, 300, 200, 100, 1};
  const std::string expected =
      "<\x07\x09" + fields + "\xff\x09\x2c\xff" + ">" + text_of(std::as_bytes(std::span(trailer)));
  extent.resize(pack_scales(writable(extent), {1, 300, 200, 100}));
  EXPECT_EQ(extent, expected);
}

TEST(ScaleCodec, DamagedBytesStayWithinTheExtent) {
  constexpr size_t kGuardBytes = 64;
  size_t refused = 0;
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    Random random(seed);
    const ScaleRun run = any_run(random);
    std::string extent = extent_with(run, 10, 4, 50, random);
    uint32_t size_bytes = pack_scales(writable(extent), run);
    if (size_bytes == 0) continue;
    // The end holds the exceptions and the trailer, which steer the expansion.
    extent[size_bytes - 1 - random.below(std::min(size_bytes, 60U))] = static_cast<char>(random.next());
    if (random.below(10) == 0) size_bytes = random.below(extent.size() + 10);
    const std::string guard(kGuardBytes, '#');
    std::string guarded = guard;
    guarded.append(extent).append(guard);
    refused += expand_scales(writable(guarded).subspan(kGuardBytes, extent.size()), size_bytes) ? 0 : 1;
    ASSERT_TRUE(guarded.starts_with(guard) && guarded.ends_with(guard)) << seed;
  }
  EXPECT_GT(refused, 500U);
}

TEST(ScaleCodec, FindsEveryScaleOfAReleasedExpert) {
  const ExpertLayout layout = expert_layout(released_config().moe);
  uint64_t found = 0;
  for (uint64_t offset = 0; offset < layout.size_bytes; offset += kMaxExtentBytes) {
    found += scales_within(layout, offset, kMaxExtentBytes).count;
  }
  EXPECT_EQ(found, layout.size_bytes / 17);
  const ScaleRun run = scales_within(layout, layout.down.scales_offset + 100, 50);
  EXPECT_THAT((std::array{run.offset, run.count, run.row_scales, run.first_column}), ElementsAre(0, 50, 96, 4));
}

}  // namespace
}  // namespace millrace
