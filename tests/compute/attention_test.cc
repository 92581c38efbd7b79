#include <algorithm>
#include <cmath>

#include "compute/arithmetic.h"
#include "rig.h"

namespace millrace {
namespace {

class Kda : public OperationTest {
 protected:
  float64::Kda random_kda(size_t heads, size_t head_width, size_t conv_taps) {
    float64::Kda kda{{heads, head_width, conv_taps, -5}};
    kda.conv = random_floats(random_, conv_taps * 3 * kda.sizes.width());
    // Some channels forget at once and others hardly at all.
    kda.decay_bias = random_floats(random_, kda.sizes.width(), 4);
    for (float& bias : kda.decay_bias) bias -= 3;
    kda.decay_rate = random_floats(random_, heads);
    for (float& rate : kda.decay_rate) rate = std::exp(rate);
    return kda;
  }

  template <typename Trial>
  void for_random_kdas(Trial trial) {
    for (const size_t head_width : {1, 3, 8, 16, 21, 32, 45, 64, 83, 128}) {
      const size_t heads = random_size(random_, head_width > 50 ? 2 : 7);
      const size_t conv_taps = head_width == 128 ? 4 : 1 + head_width % 6;
      SCOPED_TRACE(fmt::format("{} heads of {}, {} taps", heads, head_width, conv_taps));
      trial(random_kda(heads, head_width, conv_taps));
    }
  }

  Table random_input(const float64::Kda& kda, size_t rows) {
    return random_table(random_, rows, kda.sizes.input_width(), 2);
  }

  static Rows new_state(Stage& stage, const float64::Kda& kda) {
    return stage.rows({Floats(kda.sizes.state_floats())});
  }

  static Table run(Stage& stage, const float64::Kda& kda, const Table& input,
                   const std::vector<KdaSequence>& sequences) {
    KdaWeights weights = kda.sizes;
    weights.conv = stage.floats(kda.conv);
    weights.decay_bias = stage.floats(kda.decay_bias);
    weights.decay_rate = stage.floats(kda.decay_rate);
    const Rows output = stage.poisoned(input.size(), weights.width());
    stage.backend().run_kda(weights, stage.rows(input), sequences, output);
    return stage.read(output);
  }

  static Table commit(Stage& stage, const float64::Kda& kda, const Table& input, Rows state) {
    return input.empty() ? input : run(stage, kda, input, {{0, input.size(), input.size(), state.data}});
  }

  void check_sequence(const float64::Kda& kda, const Table& input) {
    check(float64::run_kda(kda, input), [&](Stage& stage, size_t first, size_t count) {
      const Rows state = new_state(stage, kda);
      commit(stage, kda, slice(input, 0, first), state);
      Table output = commit(stage, kda, slice(input, first, count), state);
      stage.read(state);
      return output;
    });
  }
};
MILLRACE_TEST_ON_EVERY_BACKEND(Kda);

TEST_P(Kda, FollowsTheRecurrenceWhereverACallBegins) {
  for_random_kdas([&](const float64::Kda& kda) {
    check_sequence(kda, random_input(kda, kda.sizes.head_width == 16 ? 300 : 10 + random_.below(30)));
  });
}

// Saved prefixes carry it from one processor to another. Where the keys are zero it only decays, until it is cut.
TEST_P(Kda, TheStateHasTheReferencesBitsAndNoSubnormals) {
  for_random_kdas([&](const float64::Kda& kda) {
    Table input = random_input(kda, 30);
    for (Floats& row : std::span(input).subspan(3)) std::fill_n(row.begin(), 3 * kda.sizes.width(), 0.0F);
    const auto state_on = [&](Stage stage) {
      const Rows state = new_state(stage, kda);
      commit(stage, kda, input, state);
      return stage.read(state);
    };
    const Table state = state_on(new_stage());
    EXPECT_TRUE(same_bits(state, state_on(reference_stage())));
    EXPECT_EQ(std::ranges::count(state[0], FP_SUBNORMAL, [](float cell) { return std::fpclassify(cell); }), 0);
  });
}

TEST_P(Kda, ZeroAndTinyKeysAreHeldByTheEpsilon) {
  const float64::Kda kda = random_kda(2, 19, 1);
  Table input = random_input(kda, 6);
  for (float& value : input[0]) value = 0;
  for (size_t column = 0; column < 2 * kda.sizes.width(); ++column) input[3][column] /= 2000;
  check_sequence(kda, input);
}

TEST_P(Kda, NanInAnyInputReachesItsOwnHeadAlone) {
  const float64::Kda kda = random_kda(2, 19, 4);
  for (size_t part = 0; part < 5; ++part) {
    Table input = random_input(kda, 9);
    input[2][part * kda.sizes.width()] = kNan;
    check_sequence(kda, input);
  }
}

TEST_P(Kda, ProvisionalRowsAreComputedAndLeaveNoTrace) {
  for_random_kdas([&](const float64::Kda& kda) {
    const Table history = random_input(kda, 3);
    const Table input = random_input(kda, 7);
    for (const size_t committed : {0, 1, 2, 6}) {
      SCOPED_TRACE(fmt::format("{} committed", committed));
      Stage stage = new_stage();
      const Rows plain = new_state(stage, kda);
      const Rows drafted = new_state(stage, kda);
      commit(stage, kda, history, plain);
      commit(stage, kda, history, drafted);
      const Table output = run(stage, kda, input, {{0, input.size(), committed, drafted.data}});
      Table expected = commit(stage, kda, slice(input, 0, committed), plain);
      EXPECT_TRUE(same_bits(stage.read(drafted), stage.read(plain)));
      append(expected, commit(stage, kda, slice(input, committed, input.size() - committed), plain));
      EXPECT_TRUE(same_bits(output, expected));
    }
  });
}

TEST_P(Kda, SequencesShareACall) {
  for_random_kdas([&](const float64::Kda& kda) {
    Stage stage = new_stage();
    Table input;
    Table expected;
    std::vector<KdaSequence> sequences;
    std::vector<std::pair<Rows, Rows>> states;
    for (const size_t rows : {5, 1, 9, 2}) {
      const Rows alone = new_state(stage, kda);
      const Rows shared = new_state(stage, kda);
      const Table history = random_input(kda, random_.below(5));
      commit(stage, kda, history, alone);
      commit(stage, kda, history, shared);
      const Table own = random_input(kda, rows);
      const size_t committed = random_.below(rows + 1);
      append(expected, run(stage, kda, own, {{0, rows, committed, alone.data}}));
      sequences.push_back({input.size(), rows, committed, shared.data});
      append(input, own);
      states.emplace_back(alone, shared);
    }
    EXPECT_TRUE(same_bits(run(stage, kda, input, sequences), expected));
    for (const auto& [alone, shared] : states) EXPECT_TRUE(same_bits(stage.read(shared), stage.read(alone)));
  });
}

class Attend : public OperationTest {
 protected:
  // The rows of one sequence, and its cache.
  struct Context {
    Table entries;
    Table queries;
    std::vector<size_t> positions;
  };

  float64::Attention random_attention(AttentionWeights sizes, size_t latent_width) {
    return {sizes, random_matrix(random_, WeightFormat::kBf16, sizes.heads * (sizes.key_width + sizes.value_width),
                                 latent_width)};
  }

  Context random_context(const float64::Attention& attention, const std::vector<size_t>& positions) {
    const AttentionWeights& sizes = attention.sizes;
    return {random_table(random_, *std::max_element(positions.begin(), positions.end()),
                         attention.expansion.columns + sizes.shared_key_width, 2),
            random_table(random_, positions.size(), sizes.heads * (sizes.key_width + sizes.shared_key_width), 3),
            positions};
  }

  void check_attention(const float64::Attention& attention, const std::vector<Context>& contexts) {
    const AttentionWeights& sizes = attention.sizes;
    SCOPED_TRACE(fmt::format("{} heads, keys {} + {}, values {}, latents {}", sizes.heads, sizes.key_width,
                             sizes.shared_key_width, sizes.value_width, attention.expansion.columns));
    float64::Expected expected;
    Table queries;
    for (const Context& context : contexts) {
      append(expected, float64::attend(attention, context.queries, context.entries, context.positions));
      append(queries, context.queries);
    }
    check(expected, [&](Stage& stage, size_t first, size_t count) {
      std::vector<std::vector<float*>> pages(contexts.size());
      std::vector<AttentionContext> visible;
      for (size_t index = 0; index < contexts.size(); ++index) {
        pages[index] = stage.pages(contexts[index].entries);
        for (const size_t positions : contexts[index].positions) visible.push_back({pages[index], positions});
      }
      AttentionWeights weights = sizes;
      weights.expansion = stage.matrix(attention.expansion);
      const Rows output = stage.poisoned(count, sizes.heads * sizes.value_width);
      stage.backend().attend(weights, stage.rows(slice(queries, first, count)), slice(visible, first, count), output);
      return stage.read(output);
    });
  }
};
MILLRACE_TEST_ON_EVERY_BACKEND(Attend);

TEST_P(Attend, RowsOfSeveralSequences) {
  for (size_t trial = 0; trial < 12; ++trial) {
    const AttentionWeights sizes{random_size(random_, 12), random_size(random_, 40), random_size(random_, 20),
                                 random_size(random_, 40)};
    const float64::Attention attention = random_attention(sizes, random_size(random_, 100));
    std::vector<Context> contexts(1 + trial % 3);
    for (Context& context : contexts) {
      std::vector<size_t> positions(random_size(random_, 8));
      for (size_t& seen : positions) seen = random_size(random_, 4 * kPagePositions);
      context = random_context(attention, positions);
    }
    check_attention(attention, contexts);
  }
}

TEST_P(Attend, EveryContextLengthUpToAndAroundThePageEnds) {
  std::vector<size_t> positions = {255, 256, 257, 384, 385, 700};
  for (size_t seen = 1; seen < kPagePositions + 4; ++seen) positions.push_back(seen);
  const float64::Attention attention = random_attention({2, 9, 5, 7}, 37);
  check_attention(attention, {random_context(attention, positions)});
}

TEST_P(Attend, ContextsOfMorePagesThanParts) {
  constexpr size_t kPositions = arithmetic::kMaxContextParts * kPagePositions;
  const float64::Attention attention = random_attention({1, 2, 1, 2}, 3);
  check_attention(attention, {random_context(attention, {kPositions, kPositions + 1, 2 * kPositions + 200})});
}

TEST_P(Attend, ManyHeads) {
  for (const size_t heads : {23, 24, 25, 49, 96}) {
    const float64::Attention attention = random_attention({heads, 5, 3, 4}, 19);
    check_attention(attention, {random_context(attention, {1, 130, 77, 3, 260})});
  }
}

TEST_P(Attend, TheReleasedWidths) {
  const float64::Attention attention = random_attention({2, 128, 64, 128}, 512);
  check_attention(attention, {random_context(attention, {1, 2, 3, 4, 50, 127, 128, 129, 140})});
}

TEST_P(Attend, ScoresBeyondTheRangeOfExp) {
  const float64::Attention attention = random_attention({1, 4, 1, 6}, 19);
  Context context = random_context(attention, {300, 300, 100, 200});
  // The shared key decides. For the first row a later page outscores all before it; for the second, the first page.
  for (size_t position = 0; position < 300; ++position) {
    context.entries[position].back() = position == 5 ? 1.0F : position == 150 ? 3.0F : 2.0F;
  }
  for (size_t row = 0; row < 4; ++row) context.queries[row] = {0, 0, 0, 0, row % 2 == 0 ? 1000.0F : -1000.0F};
  check_attention(attention, {context});
}

TEST_P(Attend, NanReachesJustTheRowsThatSeeIt) {
  const float64::Attention attention = random_attention({3, 9, 5, 7}, 37);
  for (const size_t position : {0, 128, 140}) {
    for (const size_t column : {0, 41}) {
      Context context = random_context(attention, {1, 128, 129, 140, 141, 300});
      context.entries[position][column] = kNan;
      check_attention(attention, {context});
    }
  }
  Context context = random_context(attention, {1, 200, 5});
  context.queries[0].front() = context.queries[1].back() = kNan;
  check_attention(attention, {context});
}

class AttendPlainly : public OperationTest {
 protected:
  void check_attention(const Table& queries, const Table& keys, const Table& values, size_t head_width) {
    SCOPED_TRACE(fmt::format("{} keys, with heads of {} in {}", keys.size(), head_width, keys[0].size()));
    check(float64::attend_plainly(queries, keys, values, head_width), [&](Stage& stage, size_t first, size_t count) {
      const Rows output = stage.poisoned(count, queries[0].size());
      stage.backend().attend_plainly(
          {stage.rows(slice(queries, first, count)), stage.rows(keys), stage.rows(values), head_width}, output);
      return stage.read(output);
    });
  }

  void check_random(size_t rows, size_t positions, size_t heads, size_t head_width) {
    const Table queries = random_table(random_, rows, heads * head_width, 3);
    const Table keys = random_table(random_, positions, heads * head_width, 2);
    check_attention(queries, keys, random_table(random_, positions, heads * head_width), head_width);
  }
};
MILLRACE_TEST_ON_EVERY_BACKEND(AttendPlainly);

TEST_P(AttendPlainly, AnyShape) {
  for (size_t trial = 0; trial < 10; ++trial) {
    const std::array sizes = {random_size(random_, 60), random_size(random_, 300), random_size(random_, 4)};
    check_random(sizes[0], sizes[1], sizes[2], random_size(random_, 40));
  }
}

TEST_P(AttendPlainly, OnEitherSideOfAPageAndForManyRows) {
  for (const size_t positions : {127, 128, 129, 700}) check_random(5, positions, 1, 12);
  check_random(270, 20, 2, 4);
}

TEST_P(AttendPlainly, TheReleasedWidths) {
  check_random(27, 140, 2, 128);
  check_random(6, 140, 3, 64);
}

TEST_P(AttendPlainly, ScoresBeyondTheRangeOfExpAndNan) {
  Table keys(300, {2, 2});
  keys[5] = {1, 1};
  keys[150] = {3, 3};
  Table values = random_table(random_, 300, 2);
  check_attention({{1000, -1000}, {kNan, 1}}, keys, values, 1);
  keys[200][0] = values[299][1] = kNan;
  check_attention({{1, 1}}, keys, values, 1);
}

}  // namespace
}  // namespace millrace
