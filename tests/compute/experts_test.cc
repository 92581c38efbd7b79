#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "rig.h"

namespace millrace {
namespace {

using testing::ElementsAre;

// Low enough to bend ordinary values.
constexpr GluCaps kCaps = {1.5F, 2.5F};

class Experts : public OperationTest {
 protected:
  std::vector<Route> route(const Table& logits, const Floats& bias, size_t experts_per_row) {
    Stage stage = new_stage();
    return stage.backend().route({stage.floats(bias), experts_per_row, 1}, stage.rows(logits));
  }

  std::vector<uint32_t> chosen(const Floats& logits, const Floats& bias, size_t experts_per_row) {
    std::vector<uint32_t> experts;
    for (const Route& choice : route({logits}, bias, experts_per_row)) experts.push_back(choice.expert);
    return experts;
  }

  std::vector<float64::Expert> random_experts(size_t count, size_t width, size_t inner_width) {
    std::vector<float64::Expert> experts(count);
    for (float64::Expert& expert : experts) {
      expert = {random_matrix(random_, WeightFormat::kMxfp4, inner_width, width),
                random_matrix(random_, WeightFormat::kMxfp4, inner_width, width),
                random_matrix(random_, WeightFormat::kMxfp4, width, inner_width)};
    }
    return experts;
  }

  // The experts' outputs follow one another, so a part of them leaves out some experts and cuts others short.
  void check_experts(const std::vector<float64::Expert>& experts, const std::vector<size_t>& row_counts) {
    const Table input = random_table(random_, 50, experts[0].gate.columns, 2);
    std::vector<uint32_t> input_rows;
    float64::Expected expected;
    for (size_t index = 0; index < experts.size(); ++index) {
      Table gathered(row_counts[index]);
      for (Floats& row : gathered) row = input[input_rows.emplace_back(random_.below(input.size()))];
      append(expected, float64::run_expert(experts[index], gathered, kCaps));
    }
    check(expected, [&](Stage& stage, size_t first, size_t count) {
      const Rows output = stage.poisoned(count, input[0].size());
      std::vector<ExpertWork> work;
      for (size_t index = 0, start = 0; index < experts.size(); start += row_counts[index++]) {
        const size_t begin = std::max(start, first);
        const size_t end = std::min(start + row_counts[index], first + count);
        if (begin >= end) continue;
        work.push_back({stage.matrix(experts[index].gate), stage.matrix(experts[index].up),
                        stage.matrix(experts[index].down), std::span(input_rows).subspan(begin, end - begin),
                        output.rows(begin - first, end - begin)});
      }
      stage.backend().run_experts(work, stage.rows(input), kCaps);
      return stage.read(output);
    });
  }
};
MILLRACE_TEST_ON_EVERY_BACKEND(Experts);

TEST_P(Experts, Route) {
  for (size_t trial = 0; trial < 20; ++trial) {
    const size_t experts = trial == 0 ? 896 : random_size(random_, 1000);
    const size_t experts_per_row = trial == 0 ? 16 : random_size(random_, std::min<size_t>(experts, 20));
    const Table logits = random_table(random_, trial == 0 ? 60 : random_size(random_, 100), experts, 4);
    const Floats bias = random_floats(random_, experts, 0.3F);
    check(float64::route(logits, bias, experts_per_row, 2.5), [&](Stage& stage, size_t first, size_t count) {
      const std::vector<Route> routes =
          stage.backend().route({stage.floats(bias), experts_per_row, 2.5F}, stage.rows(slice(logits, first, count)));
      Table pairs(count);
      for (size_t index = 0; index < routes.size(); ++index) {
        append(pairs.at(index / experts_per_row), {static_cast<float>(routes[index].expert), routes[index].weight});
      }
      return pairs;
    });
  }
}

TEST_P(Experts, TiesGoToTheLowerNumber) {
  const Floats no_bias(43);
  // Equal logits must tie even when one falls in a whole vector and the other in the remainder.
  for (Floats logits : random_table(random_, 100, 1, 6)) {
    logits.resize(no_bias.size(), logits[0]);
    ASSERT_THAT(chosen(logits, no_bias, 3), ElementsAre(0, 1, 2)) << logits[0];
  }
  Floats logits(43, -1);
  logits[40] = 2;
  logits[7] = logits[19] = logits[42] = 1;
  EXPECT_THAT(chosen(logits, no_bias, 3), ElementsAre(7, 19, 40));
  // Both scores round to 1.
  logits[30] = 50;
  logits[31] = 60;
  EXPECT_THAT(chosen(logits, no_bias, 1), ElementsAre(30));
}

TEST_P(Experts, AmongManyTheBestMayBeNeighboursOrTied) {
  for (const size_t experts : {896, 2500}) {
    Floats logits(experts, -1);
    std::vector<uint32_t> expected(16);
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_EQ(chosen(logits, Floats(experts), 16), expected);
    std::iota(expected.begin() + 4, expected.end(), experts - 12);
    std::fill(logits.end() - 12, logits.end(), 1);
    EXPECT_EQ(chosen(logits, Floats(experts), 16), expected);
  }
}

TEST_P(Experts, TheBiasChoosesButDoesNotWeigh) {
  const std::vector<Route> routes = route({{0, 3, 0}}, {1, 0, 5}, 2);
  ASSERT_EQ(routes.size(), 2U);
  EXPECT_EQ(routes[0].expert, 0U);
  EXPECT_EQ(routes[1].expert, 2U);
  EXPECT_EQ(routes[0].weight, 0.5F);
  EXPECT_EQ(routes[1].weight, 0.5F);
}

TEST_P(Experts, VanishingScoresGiveVanishingShares) {
  for (const Route& choice : route({Floats(20, -1000)}, Floats(20), 2)) EXPECT_NEAR(choice.weight, 0, 1e-15);
}

TEST_P(Experts, ANanLogitGivesItsRowNanSharesOfRealExperts) {
  for (const size_t column : {0, 20, 42}) {
    Table logits = random_table(random_, 3, 43);
    logits[1][column] = kNan;
    const std::vector<Route> routes = route(logits, Floats(43), 4);
    ASSERT_EQ(routes.size(), 12U);
    for (size_t index = 0; index < routes.size(); ++index) {
      EXPECT_EQ(std::isnan(routes[index].weight), index / 4 == 1);
      EXPECT_LT(routes[index].expert, 43U);
    }
  }
}

TEST_P(Experts, WorkQueuedBesideTheRoutesMayOverwriteTheirLogits) {
  const Table logits = random_table(random_, 5, 43);
  Stage stage = new_stage();
  const Rows placed = stage.rows(logits);
  const Rows zeros = stage.rows(Table(5, Floats(43)));
  const std::vector<Route> routes = stage.backend().route_beside({stage.floats(Floats(43)), 4, 1}, placed,
                                                                 [&] { stage.backend().copy(zeros, placed); });
  EXPECT_TRUE(same_bits(stage.read(placed), stage.read(zeros)));
  const std::vector<Route> expected = route(logits, Floats(43), 4);
  EXPECT_TRUE(std::ranges::equal(routes, expected, {}, &Route::expert, &Route::expert));
}

TEST_P(Experts, Run) {
  for (size_t trial = 0; trial < 10; ++trial) {
    const size_t width = 32 * random_size(random_, 18);
    const size_t inner_width = 32 * random_size(random_, 1152 / width);
    std::vector<size_t> row_counts(random_size(random_, 8));
    for (size_t& count : row_counts) count = random_size(random_, 20);
    SCOPED_TRACE(fmt::format("{} x {}", inner_width, width));
    check_experts(random_experts(row_counts.size(), width, inner_width), row_counts);
  }
}

// More than a GPU's kernel has room for in its parameters.
TEST_P(Experts, RunManyExpertsOfOneRow) { check_experts(random_experts(40, 128, 128), std::vector<size_t>(40, 1)); }

TEST_P(Experts, RunMoreRowsThanOneRoundHolds) { check_experts(random_experts(4, 32, 64), {3, 1100, 400, 200}); }

TEST_P(Experts, ANanScaleSpoilsItsOwnExpertAlone) {
  std::vector<float64::Expert> experts = random_experts(4, 64, 32);
  experts[0].gate.scales.back() = experts[1].up.scales.front() = experts[3].down.scales[5] = 255;
  check_experts(experts, {1, 7, 2, 3});
}

}  // namespace
}  // namespace millrace
