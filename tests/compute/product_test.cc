#include <algorithm>
#include <cmath>

#include "rig.h"

namespace millrace {
namespace {

constexpr WeightFormat kF32 = WeightFormat::kF32;
constexpr WeightFormat kBf16 = WeightFormat::kBf16;
constexpr WeightFormat kMxfp4 = WeightFormat::kMxfp4;
constexpr WeightFormat kPacked = WeightFormat::kPackedBf16;
constexpr WeightFormat kInt8 = WeightFormat::kInt8;

Table multiply(Stage& stage, const Matrix& weights, const Table& input) {
  const Rows output = stage.poisoned(input.size(), weights.rows);
  stage.backend().multiply(weights, stage.rows(input), output);
  return stage.read(output);
}

class Multiply : public OperationTest {
 protected:
  void check_product(const HostMatrix& weights, const Table& input) {
    SCOPED_TRACE(fmt::format("format {}, {} x {}", static_cast<int>(weights.format), weights.rows, weights.columns));
    check(float64::multiply(weights, input), [&](Stage& stage, size_t first, size_t count) {
      return multiply(stage, stage.matrix(weights), slice(input, first, count));
    });
  }

  Table defined_product(const HostMatrix& weights, const Table& input) {
    Stage stage = reference_stage();
    return multiply(stage, stage.matrix(weights), input);
  }

  void check_shape(WeightFormat format, size_t outputs, size_t columns, size_t rows) {
    const HostMatrix weights = random_matrix(random_, format, outputs, columns);
    check_product(weights, random_table(random_, rows, columns));
  }

  void check_random_shapes(WeightFormat format, size_t column_multiple, size_t trials) {
    for (size_t trial = 0; trial < trials; ++trial) {
      const size_t outputs = random_size(random_, 250);
      const size_t columns = column_multiple * random_size(random_, 4224 / column_multiple);
      check_shape(format, outputs, columns, random_size(random_, std::min<size_t>(300, 4'000'000 / outputs / columns)));
    }
  }
};
MILLRACE_TEST_ON_EVERY_BACKEND(Multiply);

TEST_P(Multiply, Bf16OfAnyWidth) { check_random_shapes(kBf16, 1, 40); }
TEST_P(Multiply, Bf16InWholeGroups) { check_random_shapes(kBf16, 32, 20); }
TEST_P(Multiply, Mxfp4) { check_random_shapes(kMxfp4, 32, 30); }
TEST_P(Multiply, PackedBf16) { check_random_shapes(kPacked, 32, 15); }
TEST_P(Multiply, Int8OfAnyWidth) { check_random_shapes(kInt8, 1, 20); }
TEST_P(Multiply, Int8InWholeGroups) { check_random_shapes(kInt8, 32, 10); }
TEST_P(Multiply, F32) { check_random_shapes(kF32, 1, 15); }

TEST_P(Multiply, WidthsAroundChains) {
  for (const size_t columns : {1, 2, 31, 32, 33, 511, 512, 513, 1023, 1025, 1536, 4199}) {
    check_shape(kBf16, 7, columns, 8);
    check_shape(kInt8, 7, columns, 8);
  }
  for (const size_t columns : {32, 480, 512, 544, 1024, 3584, 4192}) check_shape(kMxfp4, 7, columns, 8);
}

TEST_P(Multiply, EveryRowCountGivesTheSameBits) {
  for (const WeightFormat format : {kBf16, kMxfp4, kPacked, kInt8}) {
    const HostMatrix weights = random_matrix(random_, format, 5, 544);
    const Table input = random_table(random_, 300, weights.columns);
    const Table whole = defined_product(weights, input);
    for (size_t count = 1; count < input.size(); count += count < 140 ? 1 : 31) {
      Stage batch = new_stage();
      ASSERT_TRUE(same_bits(multiply(batch, batch.matrix(weights), slice(input, 1, count)), slice(whole, 1, count)))
          << count << " rows";
    }
  }
}

// Aligned as a model's operands are, with more units and outputs than any block of a GPU takes at once.
TEST_P(Multiply, EveryShapeOfBlockGivesTheSameBits) {
  for (const WeightFormat format : {kBf16, kMxfp4, kPacked, kInt8}) {
    const HostMatrix weights = random_matrix(random_, format, 263, 1664);
    const Table input = random_table(random_, 131, weights.columns);
    Stage stage = new_stage();
    stage.aligns_rows = true;
    const Matrix placed = stage.matrix(weights);
    const Table whole = defined_product(weights, input);
    for (const size_t count : {1, 2, 8, 9, 17, 33, 128})
      EXPECT_TRUE(same_bits(multiply(stage, placed, slice(input, 3, count)), slice(whole, 3, count)))
          << count << " rows";
  }
}

// A GPU overlaps products that follow each other, unless one reads or writes what another writes.
TEST_P(Multiply, ProductsInARowSeeEachOthersResults) {
  constexpr size_t kWidth = 256;
  const HostMatrix weights = random_matrix(random_, kBf16, kWidth, kWidth);
  const Table start = random_table(random_, 5, kWidth);
  const auto run = [&](bool waits) {
    Stage stage = new_stage();
    stage.aligns_rows = true;
    const Matrix placed = stage.matrix(weights);
    const Rows rows = stage.rows(start);
    Random turns(3);
    for (size_t product = 0; product < 40; ++product) {
      const size_t from = turns.below(rows.count);
      stage.backend().multiply(placed, rows.rows(from, 1), rows.rows((from + 1 + turns.below(4)) % rows.count, 1));
      if (waits) stage.backend().finish();
    }
    return stage.read(rows);
  };
  const Table expected = run(true);
  ASSERT_TRUE(std::isnormal(expected[0][0]));
  EXPECT_TRUE(same_bits(run(false), expected));
}

TEST_P(Multiply, ManyOutputs) {
  check_shape(kBf16, 3001, 45, 9);
  check_shape(kMxfp4, 3001, 64, 9);
  check_shape(kPacked, 3001, 64, 9);
  check_shape(kInt8, 3001, 45, 9);
}

TEST_P(Multiply, MoreInputThanIsPackedAtOnce) {
  const HostMatrix weights = random_matrix(random_, kBf16, 2, 4199);
  const Table input = random_table(random_, 2200, weights.columns);
  Stage stage = new_stage();
  EXPECT_TRUE(same_bits(multiply(stage, stage.matrix(weights), input), defined_product(weights, input)));
}

// The benchmark of the GPU's kernels measures that figure, for 7,168 columns.
TEST_P(Multiply, ErrsNoMoreThanCublasAtTheReleasedWidths) {
  constexpr double kCublasRelativeError = 1.4e-6;
  for (const auto& [format, columns] : {std::pair(kMxfp4, 3584), {kBf16, 7168}, {kBf16, 33792}}) {
    const HostMatrix weights = random_matrix(random_, format, 32, columns);
    const Table input = random_table(random_, 4, columns);
    Stage stage = new_stage();
    const Table found = multiply(stage, stage.matrix(weights), input);
    const float64::Expected expected = float64::multiply(weights, input);
    double squared_errors = 0;
    double squares = 0;
    for (size_t row = 0; row < input.size(); ++row) {
      for (size_t output = 0; output < weights.rows; ++output) {
        squared_errors += std::pow(found[row][output] - expected[row][output].exact, 2);
        squares += std::pow(expected[row][output].exact, 2);
      }
    }
    EXPECT_LE(std::sqrt(squared_errors / squares), kCublasRelativeError) << columns << " columns";
  }
}

TEST_P(Multiply, WeightsAtAnyAddress) {
  for (const WeightFormat format : {kBf16, kMxfp4, kPacked, kInt8}) {
    const HostMatrix weights = random_matrix(random_, format, 9, 576);
    const Table input = random_table(random_, 7, weights.columns);
    size_t offset_bytes = 0;
    check(float64::multiply(weights, input), [&](Stage& stage, size_t first, size_t count) {
      return multiply(stage, stage.unaligned_matrix(weights, offset_bytes++), slice(input, first, count));
    });
  }
}

// Each output is one weight times a power of two, so nothing rounds.
TEST_P(Multiply, DecodesEveryMxfp4CodeAtEveryScaleExactly) {
  for (int scale = 0; scale < 255; ++scale) {
    HostMatrix weights{kMxfp4, 16, 32};
    weights.scales.assign(weights.rows, static_cast<uint8_t>(scale));
    // Larger weights than these are beyond float32.
    const uint8_t mask = scale == 254 ? 0xbb : scale == 253 ? 0xdd : 0xff;
    for (size_t index = 0; index < 256; ++index) weights.values.push_back(static_cast<uint8_t>(index) & mask);
    Table input(32, Floats(32));
    for (size_t row = 0; row < input.size(); ++row) input[row][row] = std::ldexp(1.0F, (127 - scale) / 2);
    float64::Expected expected = float64::multiply(weights, input);
    for (auto& row : expected) {
      for (float64::Value& value : row) value.slack = 0;
    }
    Stage stage = new_stage();
    const Matrix placed = stage.matrix(weights);
    ASSERT_TRUE(float64::matches(multiply(stage, placed, input), expected)) << "scale " << scale;
    const size_t row = scale % input.size();
    ASSERT_TRUE(float64::matches(multiply(stage, placed, {input[row]}), {expected[row]})) << "scale " << scale;
  }
}

TEST_P(Multiply, AWeightBeyondFloat32IsNotClamped) {
  const HostMatrix weights{kMxfp4, 1, 32, std::vector<uint8_t>(16, 0x77), {254}};
  for (const size_t rows : {1, 9}) {
    Stage stage = new_stage();
    EXPECT_FALSE(std::isfinite(multiply(stage, stage.matrix(weights), Table(rows, Floats(32, 1)))[0][0]));
  }
}

TEST_P(Multiply, Scale255IsNanEvenOverZeros) {
  HostMatrix weights = random_matrix(random_, kMxfp4, 6, 64);
  weights.scales[3] = weights.scales[10] = 255;
  std::fill_n(&weights.values[3 * 16], 16, 0);
  check_product(weights, random_table(random_, 9, 64));
}

TEST_P(Multiply, NanSpoilsItsOwnRowOrOutputAlone) {
  for (const size_t columns : {45, 64}) {
    HostMatrix weights = random_matrix(random_, kBf16, 6, columns);
    // The first weight of output 2, which lies right after the last of output 1.
    weights.values[4 * columns] = 0xc0;
    weights.values[4 * columns + 1] = 0x7f;
    Table input = random_table(random_, 9, columns);
    input[4].back() = kNan;
    check_product(weights, input);
  }
}

// Sums of small whole numbers do not round, so the one rounding is the scale's.
TEST_P(Multiply, AnInt8ScaleMultipliesTheFinishedSumOnce) {
  const HostMatrix weights = random_matrix(random_, kInt8, 9, 1600);
  Table input(30, Floats(weights.columns));
  Table expected(input.size(), Floats(weights.rows));
  for (size_t row = 0; row < input.size(); ++row) {
    for (float& value : input[row]) value = static_cast<float>(random_.below(9)) - 4;
    for (size_t output = 0; output < weights.rows; ++output) {
      float& sum = expected[row][output];
      for (size_t column = 0; column < weights.columns; ++column)
        sum += input[row][column] *
               static_cast<float>(static_cast<int8_t>(weights.values[output * weights.columns + column]));
      sum *= reinterpret_cast<const float*>(weights.scales.data())[output];
    }
  }
  for (const size_t rows : {1, 30}) {
    Stage stage = new_stage();
    EXPECT_TRUE(same_bits(multiply(stage, stage.matrix(weights), slice(input, 0, rows)), slice(expected, 0, rows)));
  }
}

TEST_P(Multiply, NoRowsWriteNothing) {
  Stage stage = new_stage();
  const Rows output = stage.poisoned(0, 5);
  stage.backend().multiply(stage.matrix(random_matrix(random_, kBf16, 5, 40)), stage.poisoned(0, 40), output);
  EXPECT_TRUE(stage.read(output).empty());
}

class PackedProduct : public OperationTest {
 protected:
  static void set_weight(HostMatrix& bf16, size_t row, size_t column, uint64_t bits) {
    bf16.values.at(2 * (row * bf16.columns + column)) = static_cast<uint8_t>(bits);
    bf16.values.at(2 * (row * bf16.columns + column) + 1) = static_cast<uint8_t>(bits >> 8);
  }

  // One weight in `spacing` lies far above the others. All of those are of one size, so that each shows in the sum.
  HostMatrix with_outliers(size_t rows, size_t columns, size_t spacing) {
    HostMatrix bf16 = random_matrix(random_, kBf16, rows, columns);
    for (size_t index = 0; index < rows * columns; ++index) {
      if (random_.below(spacing) == 0) set_weight(bf16, 0, index, (random_.next() & 0x81ff) | 0x4600);
    }
    return bf16;
  }

  void expect_bf16_bits(const HostMatrix& bf16, const Table& input) {
    Stage stage = new_stage();
    EXPECT_TRUE(same_bits(multiply(stage, stage.matrix(packed_matrix(bf16)), input),
                          multiply(stage, stage.matrix(bf16), input)))
        << bf16.rows << " x " << bf16.columns << ", " << input.size() << " rows";
  }
};
MILLRACE_TEST_ON_EVERY_BACKEND(PackedProduct);

TEST_P(PackedProduct, HasTheBitsOfBf16WithFewOrManyPatches) {
  for (size_t trial = 0; trial < 60; ++trial) {
    const HostMatrix bf16 =
        with_outliers(random_size(random_, 250), 32 * random_size(random_, 132), 1 + random_size(random_, 4000));
    const size_t most_rows = std::min<size_t>(300, 8'000'000 / bf16.rows / bf16.columns);
    expect_bf16_bits(bf16, random_table(random_, random_size(random_, most_rows), bf16.columns));
  }
}

TEST_P(PackedProduct, HasTheBitsOfBf16AtEveryRowCount) {
  const HostMatrix bf16 = with_outliers(7, 1056, 40);
  ASSERT_GT(packed_matrix(bf16).patches.size(), 400U);
  const Table input = random_table(random_, 300, bf16.columns);
  for (size_t count = 1; count <= input.size(); count += count < 140 ? 1 : 32)
    expect_bf16_bits(bf16, slice(input, 0, count));
}

// Each output is one weight, times a power of two that keeps subnormal ones in range.
TEST_P(PackedProduct, DecodesEveryFiniteBitPatternInAndOutOfTheWindow) {
  for (const size_t step : {1, 2053}) {
    HostMatrix bf16 = random_matrix(random_, kBf16, 2048, 32);
    for (size_t index = 0; index < 65536; ++index) {
      const size_t bits = index * step % 65536;
      set_weight(bf16, 0, index, (bits & 0x7f80) == 0x7f80 ? 0 : bits);
    }
    for (const float factor : {1.0F, 0x1p30F}) {
      Table input(32, Floats(32));
      for (size_t row = 0; row < input.size(); ++row) input[row][row] = factor;
      expect_bf16_bits(bf16, input);
      for (size_t first = 0; first < input.size(); first += 4) expect_bf16_bits(bf16, slice(input, first, 4));
    }
  }
}

TEST_P(PackedProduct, KeepsInfinitiesNansZerosAndSubnormals) {
  HostMatrix bf16 = random_matrix(random_, kBf16, 16, 1056);
  size_t row = 0;
  for (const uint16_t bits : {0x7f80, 0xff80, 0x7fc0, 0xffa5, 0x0000, 0x8000, 0x0001, 0x807f}) {
    set_weight(bf16, row, row % 4 == 0 ? 0 : row % 4 == 2 ? 1055 : 512, bits);
    for (size_t column = 0; column < bf16.columns; ++column) set_weight(bf16, row + 1, column, bits);
    row += 2;
  }
  for (const size_t rows : {1, 8, 40}) expect_bf16_bits(bf16, random_table(random_, rows, bf16.columns));
}

TEST_P(PackedProduct, ARangeOfRowsFindsItsPatches) {
  const HostMatrix bf16 = with_outliers(230, 576, 100);
  const HostMatrix packed = packed_matrix(bf16);
  for (size_t trial = 0; trial < 20; ++trial) {
    const size_t count = random_size(random_, bf16.rows);
    const size_t first = trial == 0 ? bf16.rows - count : random_.below(bf16.rows - count + 1);
    const Table input = random_table(random_, random_size(random_, 40), bf16.columns);
    Stage stage = new_stage();
    EXPECT_TRUE(same_bits(multiply(stage, stage.matrix(packed).row_range(first, count), input),
                          multiply(stage, stage.matrix(bf16).row_range(first, count), input)));
  }
}

}  // namespace
}  // namespace millrace
