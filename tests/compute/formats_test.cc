#include <algorithm>
#include <cmath>

#include "base/floats.h"
#include "compute/int8_rows.h"
#include "compute/packed_bf16.h"
#include "operands.h"
#include "support/files.h"

namespace millrace {
namespace {

using Weights = std::vector<uint16_t>;

Matrix matrix_of(const Weights& weights, size_t columns) {
  return {WeightFormat::kBf16, weights.size() / columns, columns, reinterpret_cast<const std::byte*>(weights.data())};
}

size_t fewest_patches(std::span<const uint16_t> row) {
  ptrdiff_t most = 0;
  for (unsigned base = 0; base <= PackedRow::kMaxBase; ++base)
    most = std::max(most,
                    std::count_if(row.begin(), row.end(), [&](uint16_t bits) { return (bits >> 8 & 127) - base < 8; }));
  return row.size() - most;
}

TEST(PackedBf16, AnyBitsComeBackAndTakeTheFewestPatches) {
  Random random(1);
  for (size_t trial = 0; trial < 300; ++trial) {
    const size_t columns = 32 * random_size(random, 12);
    Weights weights(columns * random_size(random, 5));
    const uint64_t least = random.below(128);
    const uint64_t spread = random_size(random, 128);
    for (uint16_t& bits : weights) {
      bits = static_cast<uint16_t>(random.next());
      if (random.below(50) > 0) bits = (bits & 0x80ff) | (least + random.below(1 + random.below(spread))) % 128 << 8;
    }
    const Matrix bf16 = matrix_of(weights, columns);
    const std::vector<std::byte> bytes = pack_bf16(bf16).value();
    const Matrix packed = Matrix::over(WeightFormat::kPackedBf16, bf16.rows, columns, bytes.data());
    Weights unpacked(weights.size());
    unpack_bf16(packed, std::as_writable_bytes(std::span(unpacked)));
    ASSERT_EQ(unpacked, weights);
    size_t patches = 0;
    for (size_t row = 0; row < bf16.rows; ++row) {
      patches += fewest_patches(std::span(weights).subspan(row * columns, columns));
      ASSERT_LE(reinterpret_cast<const PackedRow*>(packed.scales)[row].base(), PackedRow::kMaxBase);
    }
    ASSERT_EQ(bytes.size(), packed.patches_offset() + 4 * patches);
  }
}

TEST(PackedBf16, NeedsWholeGroups) { EXPECT_FALSE(pack_bf16(matrix_of(Weights(96), 48))); }

TEST(Int8Rows, RoundToTheNearestStepOfTheirOwnScale) {
  Weights weights;
  for (const float weight : {-254.0F, 3.0F, 5.0F, -1.5F, 0.0F, 0.0F, -0.0F,     0.0F,      1.0F, INFINITY,
                             0.0F,    0.0F, kNan, 1.0F,  1.0F, 1.0F, 0x1p-130F, 0x1p-132F, 0.0F, 0.0F})
    weights.push_back(truncate_to_bf16(weight));
  std::vector<int8_t> values(weights.size(), 99);
  Floats scales(5);
  round_to_int8(matrix_of(weights, 4), std::as_writable_bytes(std::span(values)), scales);
  EXPECT_THAT(values, ElementsAre(-127, 2, 2, -1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 127, 32, 0, 0));
  EXPECT_TRUE(same_bits({scales}, {{2, 0, kNan, kNan, 0x1p-130F / 127}}));
}

}  // namespace
}  // namespace millrace
