#include "engine/generation.h"

#include <cmath>
#include <numeric>

#include "support/files.h"
#include "support/tables.h"

namespace millrace {
namespace {

using Weights = std::vector<double>;

// Out of order, so that a token's id says nothing of its rank.
const Weights kProbabilities = {0.1, 0.4, 0.05, 0.25, 0.02, 0.18};

Floats logits_of(const Weights& probabilities, double offset = 0) {
  Floats logits;
  for (const double probability : probabilities) logits.push_back(static_cast<float>(std::log(probability) + offset));
  return logits;
}

std::vector<TokenId> draws(const Floats& logits, const SamplingOptions& options, size_t count) {
  std::vector<TokenId> tokens(count);
  for (size_t position = 0; position < count; ++position) tokens[position] = sample_token(logits, options, position);
  return tokens;
}

// Pearson's test, with a bound that chance passes about once in 100,000 seeds. A weight of 0 allows no draw.
testing::AssertionResult follows(const std::vector<TokenId>& tokens, const Weights& weights) {
  Weights counts(weights.size());
  for (const TokenId token : tokens) ++counts.at(token);
  const double scale = static_cast<double>(tokens.size()) / std::accumulate(weights.begin(), weights.end(), 0.0);
  double chi_square = 0;
  double freedom = -1;
  for (size_t token = 0; token < weights.size(); ++token) {
    if (weights[token] == 0 && counts[token] == 0) continue;
    chi_square += std::pow(counts[token] - scale * weights[token], 2) / (scale * weights[token]);
    ++freedom;
  }
  if (chi_square <= freedom + 4.3 * std::sqrt(2 * freedom) + 12) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "chi-square " << chi_square << " for " << testing::PrintToString(counts);
}

testing::AssertionResult leaves(const SamplingOptions& options, const Weights& weights) {
  return follows(draws(logits_of(kProbabilities), options, 20000), weights);
}

TEST(Sampler, GreedyTakesTheLikeliestAndTheLowestIdOnATie) {
  EXPECT_EQ(sample_token(Floats{-3, -1, -2}, {}, 0), 1U);
  EXPECT_THAT(draws({0, 5, 1, 5}, {.top_k = 3, .top_p = 0.9, .seed = 7}, 50), testing::Each(1));
}

TEST(Sampler, TemperatureShapesTheDistribution) {
  for (const double temperature : {1.0, 0.5, 3.0}) {
    Weights weights = kProbabilities;
    for (double& weight : weights) weight = std::pow(weight, 1 / temperature);
    EXPECT_TRUE(leaves({.temperature = temperature}, weights)) << temperature;
  }
}

TEST(Sampler, TopK) {
  EXPECT_TRUE(leaves({.temperature = 1, .top_k = 1}, {0, 1, 0, 0, 0, 0}));
  EXPECT_TRUE(leaves({.temperature = 1, .top_k = 3}, {0, 0.4, 0, 0.25, 0, 0.18}));
  EXPECT_TRUE(leaves({.temperature = 1, .top_k = 6}, kProbabilities));
  EXPECT_TRUE(leaves({.temperature = 1, .top_k = SIZE_MAX}, kProbabilities));
}

TEST(Sampler, TopPKeepsTheTokenThatReachesIt) {
  EXPECT_TRUE(leaves({.temperature = 1, .top_p = 0}, {0, 1, 0, 0, 0, 0}));
  EXPECT_TRUE(leaves({.temperature = 1, .top_p = 0.64}, {0, 0.4, 0, 0.25, 0, 0}));
  EXPECT_TRUE(leaves({.temperature = 1, .top_p = 0.66}, {0, 0.4, 0, 0.25, 0, 0.18}));
  EXPECT_TRUE(leaves({.temperature = 1, .top_p = 0.999}, kProbabilities));
}

TEST(Sampler, MinPIsAShareOfTheLikeliest) {
  EXPECT_TRUE(leaves({.temperature = 1, .min_p = 0.24}, {0.1, 0.4, 0, 0.25, 0, 0.18}));
  EXPECT_TRUE(leaves({.temperature = 1, .min_p = 0.26}, {0, 0.4, 0, 0.25, 0, 0.18}));
  EXPECT_TRUE(leaves({.temperature = 1, .min_p = 1}, {0, 1, 0, 0, 0, 0}));
  EXPECT_TRUE(follows(draws({2, 1, 2}, {.temperature = 1, .min_p = 1}, 2000), {1, 0, 1}));
}

// In another order, each of these would keep one more token or one fewer.
TEST(Sampler, EachFilterWorksOnWhatTheOneBeforeLeft) {
  EXPECT_TRUE(leaves({.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 0.4, 0, 0.25, 0, 0}));
  EXPECT_TRUE(leaves({.temperature = 1, .top_p = 0.75, .min_p = 0.3}, {0, 0.4, 0, 0.25, 0, 0.18}));
  EXPECT_TRUE(leaves({.temperature = 0.5, .top_p = 0.75}, {0, 0.16, 0, 0.0625, 0, 0}));
  EXPECT_TRUE(leaves({.temperature = 0.5, .min_p = 0.3}, {0, 0.16, 0, 0.0625, 0, 0}));
}

TEST(Sampler, FiltersKeepTheLowerIdsOfATie) {
  EXPECT_TRUE(follows(draws(Floats(4), {.temperature = 1, .top_k = 2}, 2000), {1, 1, 0, 0}));
  EXPECT_TRUE(follows(draws(Floats(4), {.temperature = 1, .top_p = 0.5}, 2000), {1, 1, 0, 0}));
}

TEST(Sampler, TakesExtremeLogitsAndTemperatures) {
  EXPECT_TRUE(follows(draws(logits_of(kProbabilities, 5000), {.temperature = 1}, 20000), kProbabilities));
  EXPECT_THAT(draws({-3e38F, 3e38F, 0}, {.temperature = 1}, 50), testing::Each(1));
  EXPECT_TRUE(leaves({.temperature = 1e-300}, {0, 1, 0, 0, 0, 0}));
  EXPECT_TRUE(leaves({.temperature = 1e300}, Weights(6, 1)));
}

TEST(Sampler, ADrawDependsOnSeedAndPositionAlone) {
  const Floats logits = logits_of(kProbabilities);
  const SamplingOptions options{.temperature = 1, .seed = 5};
  const std::vector<TokenId> tokens = draws(logits, options, 200);
  for (size_t position = tokens.size(); position-- > 0;) {
    sample_token(logits, {.temperature = 2, .seed = position}, 3);
    ASSERT_EQ(sample_token(logits, options, position), tokens[position]);
  }
}

TEST(Sampler, NeighbouringSeedsAndPositionsAreIndependent) {
  const Floats logits(4);
  const std::vector<TokenId> base = draws(logits, {.temperature = 1, .seed = 5}, 8001);
  const std::vector<TokenId> next_seed = draws(logits, {.temperature = 1, .seed = 6}, 8001);
  const auto pairs = [](std::vector<TokenId> left, const std::vector<TokenId>& right, size_t shift) {
    left.pop_back();
    for (size_t index = 0; index < left.size(); ++index) left[index] = 4 * left[index] + right[index + shift];
    return left;
  };
  EXPECT_TRUE(follows(pairs(base, base, 1), Weights(16, 1)));
  EXPECT_TRUE(follows(pairs(base, next_seed, 0), Weights(16, 1)));
  EXPECT_TRUE(follows(pairs(next_seed, base, 1), Weights(16, 1)));
}

// A change here changes the text of every seeded request.
TEST(Sampler, SeededDrawsStayTheSameAcrossReleases) {
  Floats logits(101);
  for (size_t token = 0; token < logits.size(); ++token) logits[token] = static_cast<float>(token * 37 % 101) / 16;
  EXPECT_THAT(draws(logits, {.temperature = 1}, 8), ElementsAre(8, 43, 98, 79, 8, 12, 29, 49));
  EXPECT_THAT(draws(logits, {.temperature = 2, .seed = UINT64_MAX}, 8), ElementsAre(98, 8, 98, 8, 91, 5, 57, 95));
  EXPECT_THAT(draws(logits, {.temperature = 0.7, .top_k = 40, .top_p = 0.9, .min_p = 0.05, .seed = 42}, 8),
              ElementsAre(13, 60, 68, 38, 19, 65, 79, 87));
}

}  // namespace
}  // namespace millrace
