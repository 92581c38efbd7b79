// Memory, and the operations that work on one row at a time.
#include <algorithm>
#include <cmath>

#include "rig.h"

namespace millrace {
namespace {

class RowOperation : public OperationTest {
 protected:
  // The last row of every fourth table ends in NaN, and that of the next starts with it.
  template <typename Trial>
  void for_random_tables(float bound, Trial trial) {
    for (size_t index = 0; index < 24; ++index) {
      const size_t width = index < 2 ? 1 + 4198 * index : random_size(random_, 4200);
      Table table = random_table(random_, random_size(random_, std::min<size_t>(300, 60'000 / width)), width, bound);
      if (index % 4 == 2) table.back().back() = kNan;
      if (index % 4 == 3) table.back().front() = kNan;
      SCOPED_TRACE(fmt::format("width {}", width));
      trial(table, table.size(), width);
    }
  }

  void check_glu(const Table& gate, const Table& up, GluCaps caps) {
    check(float64::activate_glu(gate, up, caps), [&](Stage& stage, size_t first, size_t count) {
      const Rows result = stage.rows(slice(gate, first, count));
      stage.backend().activate_glu(result, stage.rows(slice(up, first, count)), caps);
      return stage.read(result);
    });
  }

  void check_sigmoid_gate(const Table& logits, const Table& values) {
    check(float64::apply_sigmoid_gate(logits, values), [&](Stage& stage, size_t first, size_t count) {
      const Rows result = stage.rows(slice(values, first, count));
      stage.backend().apply_sigmoid_gate(stage.rows(slice(logits, first, count)), result);
      return stage.read(result);
    });
  }

  void check_mix(const std::vector<Table>& sources, const Floats& query) {
    check(float64::mix_residuals(sources, query, 1e-2), [&](Stage& stage, size_t first, size_t count) {
      std::vector<Rows> placed;
      placed.reserve(sources.size());
      for (const Table& source : sources) placed.push_back(stage.rows(slice(source, first, count)));
      const Rows output = stage.poisoned(count, query.size());
      stage.backend().mix_residuals(placed, stage.floats(query), 1e-2F, output);
      return stage.read(output);
    });
  }
};
MILLRACE_TEST_ON_EVERY_BACKEND(RowOperation);

TEST_P(RowOperation, BothKindsOfGelu) {
  Table values = random_table(random_, 9, 333, 8);
  values[0] = random_floats(random_, 333, 1e-3F);
  values[1] = random_floats(random_, 333, 1e25F);
  values[2][0] = 0;
  values[2].back() = kNan;
  for (const auto& kind : {std::pair(float64::Gelu::kByTanh, arithmetic::tanh_gelu_series()),
                           std::pair(float64::Gelu::kByErf, arithmetic::erf_gelu_series())}) {
    check(float64::activate_gelu(values, kind.first), [&](Stage& stage, size_t first, size_t count) {
      const Rows result = stage.rows(slice(values, first, count));
      stage.backend().activate_gelu(result, kind.second);
      return stage.read(result);
    });
  }
}

TEST_P(RowOperation, MemoryIsZeroedAlignedAndKeepsWhatIsUploaded) {
  for (const size_t count : {1, 1001, 1'200'003}) {
    Stage stage = new_stage();
    const auto buffer = stage.backend().allocate(count * sizeof(float));
    EXPECT_EQ(buffer->size_bytes(), count * sizeof(float));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer->address()) % 256, 0U);
    const Rows rows = Rows::dense(buffer->address(), 1, count);
    EXPECT_TRUE(same_bits(download_rows(stage.backend(), rows), {Floats(count)}));
    const Table values = random_table(random_, 1, count);
    EXPECT_TRUE(same_bits(stage.read(stage.rows(values)), values));
  }
}

TEST_P(RowOperation, Copy) {
  for_random_tables(1, [&](const Table& values, size_t rows, size_t width) {
    Stage stage = new_stage();
    const Rows output = stage.poisoned(rows, width);
    stage.backend().copy(stage.rows(values), output);
    EXPECT_TRUE(same_bits(stage.read(output), values));
  });
}

TEST_P(RowOperation, Add) {
  for_random_tables(1, [&](const Table& from, size_t rows, size_t width) {
    const Table to = random_table(random_, rows, width);
    float64::Expected sums(rows, std::vector<float64::Value>(width));
    for (size_t row = 0; row < rows; ++row) {
      for (size_t column = 0; column < width; ++column) sums[row][column].exact = from[row][column] + to[row][column];
    }
    check(sums, [&](Stage& stage, size_t first, size_t count) {
      const Rows result = stage.rows(slice(to, first, count));
      stage.backend().add(stage.rows(slice(from, first, count)), result);
      return stage.read(result);
    });
  });
}

TEST_P(RowOperation, RmsNormInPlaceOrNot) {
  // Small enough for epsilon to matter.
  for_random_tables(0.01F, [&](Table& input, size_t rows, size_t width) {
    if (rows > 1) input[0].assign(width, 0);
    const Floats weight = random_floats(random_, width, 2);
    bool in_place = false;
    check(float64::rms_norm(input, weight, 1e-5), [&](Stage& stage, size_t first, size_t count) {
      in_place = !in_place;
      const Rows from = stage.rows(slice(input, first, count));
      const Rows to = in_place ? from : stage.poisoned(count, width);
      stage.backend().rms_norm(from, stage.floats(weight), 1e-5F, to);
      return stage.read(to);
    });
  });
}

TEST_P(RowOperation, MixResiduals) {
  for_random_tables(1, [&](const Table& last, size_t rows, size_t width) {
    std::vector<Table> sources(random_size(random_, 18) - 1);
    for (Table& source : sources) source = random_table(random_, rows, width, 3);
    sources.push_back(last);
    check_mix(sources, random_floats(random_, width, 3 / std::sqrt(static_cast<float>(width))));
  });
}

TEST_P(RowOperation, MixResidualsTakesScoresBeyondTheRangeOfExp) {
  check_mix({{Floats(20, -1)}, {Floats(20, 2)}, {Floats(20, 0)}}, Floats(20, 100));
  check_mix({{Floats(20, 0.1F)}, {Floats(20, 2)}}, Floats(20, -100));
}

TEST_P(RowOperation, ActivateGlu) {
  for_random_tables(30, [&](const Table& one, size_t rows, size_t width) {
    const Table other = random_table(random_, rows, width, 3);
    rows % 2 == 0 ? check_glu(one, other, {4, 25}) : check_glu(other, one, {1.5F, 7});
  });
}

TEST_P(RowOperation, ApplySigmoidGate) {
  for_random_tables(20, [&](const Table& logits, size_t rows, size_t width) {
    check_sigmoid_gate(logits, random_table(random_, rows, width));
  });
}

TEST_P(RowOperation, Rotate) {
  for (size_t trial = 0; trial < 12; ++trial) {
    const size_t rows = random_size(random_, 40);
    const Table turns = random_table(random_, rows, 2 * random_size(random_, 64));
    const size_t head_width = turns[0].size() + random_.below(3) * 43;
    const Table values = random_table(random_, rows, random_size(random_, 20) * head_width);
    check(float64::rotate(turns, values, head_width), [&](Stage& stage, size_t first, size_t count) {
      const Rows result = stage.rows(slice(values, first, count));
      stage.backend().rotate(stage.rows(slice(turns, first, count)), result, head_width);
      return stage.read(result);
    });
  }
}

TEST_P(RowOperation, ActivationsHoldAtTheExtremes) {
  Table extremes;
  for (const float size : {0.0F, 1e-30F, 1e-6F, 87.0F, 89.0F, 104.0F, 200.0F, 1e4F, 3e38F, kNan}) {
    extremes.emplace_back(19, size);
    extremes.emplace_back(19, -size);
  }
  const Table ordinary = random_table(random_, extremes.size(), 19, 3);
  check_glu(extremes, ordinary, {4, 25});
  check_glu(ordinary, extremes, {4, 25});
  check_sigmoid_gate(extremes, ordinary);
}

TEST_P(RowOperation, SumRows) {
  for_random_tables(1, [&](const Table& input, size_t rows, size_t width) {
    const size_t terms_per_row = random_size(random_, 16);
    std::vector<WeightedRow> terms(terms_per_row * random_size(random_, 20));
    for (WeightedRow& term : terms) term = {static_cast<uint32_t>(random_.below(rows)), random_floats(random_, 1)[0]};
    check(float64::sum_rows(input, terms, terms_per_row), [&](Stage& stage, size_t first, size_t count) {
      const Rows output = stage.poisoned(count, width);
      stage.backend().sum_rows(stage.rows(input), slice(terms, first * terms_per_row, count * terms_per_row), output);
      return stage.read(output);
    });
  });
}

TEST_P(RowOperation, SumRowsAddsInTheOrderGiven) {
  Stage stage = new_stage();
  const Rows input = stage.rows({Floats(19, 1e9F), Floats(19, 1)});
  const Rows output = stage.poisoned(2, 19);
  const std::vector<WeightedRow> terms = {{0, 1}, {0, -1}, {1, 1}, {1, 1}, {0, 1}, {0, -1}};
  stage.backend().sum_rows(input, terms, output);
  EXPECT_TRUE(same_bits(stage.read(output), {Floats(19, 1), Floats(19, 0)}));
}

}  // namespace
}  // namespace millrace
