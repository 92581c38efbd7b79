#include <algorithm>

#include "base/random.h"
#include "compute/int8_rows.h"
#include "install/packing/pack_trunk.h"
#include "support/files.h"

namespace millrace {
namespace {

using Bytes = std::vector<std::byte>;
using Bf16Weights = std::vector<uint16_t>;

// Any sign and mantissa, all in one window.
Bf16Weights plain_weights(size_t count) {
  Random random(1);
  Bf16Weights weights(count);
  for (uint16_t& bits : weights) bits = (random.next() & 0x87ff) | 0x3800;
  return weights;
}

Matrix matrix_of(const Bf16Weights& weights, size_t columns) {
  return {WeightFormat::kBf16, weights.size() / columns, columns, std::as_bytes(std::span(weights)).data()};
}

// In parts that end in the middle of rows and of weights.
std::optional<Bytes> convert(MatrixForm form, const Bf16Weights& weights, size_t columns) {
  constexpr size_t kPartBytes = 100'001;
  ThreadPool pool(3);
  Bytes result;
  MatrixConverter converter(form, weights.size() / columns, columns, pool,
                            [&](auto bytes) { result.insert(result.end(), bytes.begin(), bytes.end()); });
  const auto bytes = std::as_bytes(std::span(weights));
  for (size_t offset = 0; offset < bytes.size(); offset += kPartBytes)
    converter.add(bytes.subspan(offset, std::min(kPartBytes, bytes.size() - offset)));
  if (!converter.finish()) return std::nullopt;
  EXPECT_LE(result.size(), most_converted_bytes(form, weights.size() / columns, columns));
  return result;
}

TEST(MatrixConverter, EveryBitPatternSurvivesAcrossBandsAndBatches) {
  constexpr size_t kColumns = 1056;
  constexpr size_t kSpacing = 131;
  Bf16Weights weights = plain_weights(8200 * kColumns);
  for (size_t bits = 0; bits < 65536; ++bits) weights.at(bits * kSpacing) = static_cast<uint16_t>(bits);
  const Matrix bf16 = matrix_of(weights, kColumns);
  const Bytes bytes = convert(MatrixForm::kPacked, weights, kColumns).value();
  EXPECT_TRUE(bytes == pack_bf16(bf16));
  Bf16Weights unpacked(weights.size());
  unpack_bf16(Matrix::over(WeightFormat::kPackedBf16, bf16.rows, kColumns, bytes.data()),
              std::as_writable_bytes(std::span(unpacked)));
  EXPECT_TRUE(unpacked == weights);
}

// As if an address line were faulty, what is written for the last row lands in the first row too.
TEST(MatrixConverter, NoticesMemoryThatChangesTheWeightsUnderIt) {
  constexpr size_t kColumns = 64;
  constexpr size_t kPackedColumns = kColumns * 3 / 4;  // The packed row's size, in BF16 weights.
  Bf16Weights memory = plain_weights(kPackedColumns + 2 * kColumns);
  const auto bytes = std::as_writable_bytes(std::span(memory));
  const Matrix bf16{WeightFormat::kBf16, 2, kColumns, &bytes[2 * kPackedColumns]};
  Bytes elsewhere(4 * kPackedColumns);
  EXPECT_EQ(pack_and_check(bf16, elsewhere).patch_count(), 0U);
  EXPECT_THAT(error_of([&] { pack_and_check(bf16, bytes.first(4 * kPackedColumns)); }),
              HasSubstr("test this machine's memory"));
}

TEST(MatrixConverter, GivesUpBeyondOnePatchIn128) {
  Bf16Weights weights = plain_weights(64 * 128);
  for (size_t row = 0; row < 64; ++row) weights[row * 128] = 0;
  EXPECT_TRUE(convert(MatrixForm::kPacked, weights, 128));
  weights[1] = 0;
  EXPECT_FALSE(convert(MatrixForm::kPacked, weights, 128));
}

TEST(MatrixConverter, LeavesBrokenGroupsAndWhatWouldNotShrink) {
  EXPECT_FALSE(convert(MatrixForm::kPacked, plain_weights(96), 48));
  EXPECT_FALSE(convert(MatrixForm::kInt8, plain_weights(96), 4));
  EXPECT_TRUE(convert(MatrixForm::kInt8, plain_weights(96), 48));
}

TEST(MatrixConverter, RoundsAsOneCallWouldAndAlignsTheScales) {
  constexpr size_t kColumns = 1055;
  const Bf16Weights weights = plain_weights(8201 * kColumns);
  const Matrix shape{WeightFormat::kInt8, 8201, kColumns};
  Bytes expected(shape.patches_offset());
  round_to_int8(matrix_of(weights, kColumns), std::span(expected).first(weights.size()),
                {reinterpret_cast<float*>(&expected[shape.scales_offset()]), shape.rows});
  EXPECT_TRUE(convert(MatrixForm::kInt8, weights, kColumns) == expected);
}

}  // namespace
}  // namespace millrace
