#include <gmock/gmock.h>

#include <set>

#include "cache_study.h"
#include "shapes.h"

namespace millrace {
namespace {

using testing::ElementsAre;

constexpr uint64_t kGigabyte = 1'000'000'000;

// Returns the hits.
size_t take_turn(CachePolicy& policy, uint32_t layer, const std::vector<ExpertDemand>& needed, size_t pass_rows = 1) {
  policy.observe(layer, needed, pass_rows);
  size_t hits = 0;
  for (const ExpertDemand& demand : needed) {
    if (policy.contains({layer, demand.expert})) ++hits;
    policy.offer({layer, demand.expert});
  }
  return hits;
}

std::vector<ExpertDemand> each_of(uint32_t first, uint32_t count, uint32_t rows = 1) {
  std::vector<ExpertDemand> needed(count);
  for (uint32_t index = 0; index < count; ++index) needed[index] = {first + index, rows};
  return needed;
}

size_t take_pass(CachePolicy& policy, uint32_t layers, const std::vector<ExpertDemand>& needed, size_t pass_rows = 1) {
  size_t hits = 0;
  for (uint32_t layer = 1; layer < layers; ++layer) hits += take_turn(policy, layer, needed, pass_rows);
  return hits;
}

TEST(CachePolicy, EverySlotHitsOnACycleLongerThanTheCache) {
  const ModelConfig config = routing_shape(9, 32, 4);
  CachePolicy policy(config, 10, UsageCounts(config));
  take_pass(policy, 9, each_of(0, 4));
  for (int token = 0; token < 20; ++token) EXPECT_EQ(take_pass(policy, 9, each_of(0, 4)), 10);
}

TEST(CachePolicy, APromptFillsAnEmptyCacheWithItsMostUsedExperts) {
  const ModelConfig config = routing_shape(5, 64, 4);
  CachePolicy policy(config, 16, UsageCounts(config));
  std::vector<ExpertDemand> prompt = each_of(0, 64, 2);
  for (size_t expert = 60; expert < 64; ++expert) prompt[expert].rows = 70;
  take_pass(policy, 5, prompt, 100);
  EXPECT_EQ(policy.size(), 16);
  EXPECT_EQ(take_pass(policy, 5, each_of(60, 4)), 16);
}

TEST(CachePolicy, WhereEvictionsCostAnExpertMustComeBackBeforeItDisplacesOne) {
  const ModelConfig config = routing_shape(2, 32, 1);
  for (const float cost_hits : {0.0F, gpu_eviction_cost_hits(1, 1)}) {
    CachePolicy policy(config, 1, UsageCounts(config));
    policy.set_eviction_cost(cost_hits);
    take_turn(policy, 1, each_of(0, 1));
    EXPECT_TRUE(policy.contains({1, 0})) << "a free slot costs nothing";
    take_turn(policy, 1, each_of(1, 1));
    EXPECT_EQ(policy.contains({1, 1}), cost_hits == 0);
    for (int token = 0; token < 2; ++token) take_turn(policy, 1, each_of(1, 1));
    EXPECT_TRUE(policy.contains({1, 1}));
  }
  EXPECT_EQ(gpu_eviction_cost_hits(2, 1), 0);
}

TEST(CachePolicy, WidePassesDoNotFlushIt) {
  const ModelConfig config = routing_shape(5, 68, 4);
  CachePolicy policy(config, 16, UsageCounts(config));
  for (int token = 0; token < 8; ++token) take_pass(policy, 5, each_of(0, 4));
  take_pass(policy, 5, each_of(4, 64, 4), 64);
  take_pass(policy, 5, each_of(4, 64, 256), 4096);
  EXPECT_EQ(take_pass(policy, 5, each_of(0, 4)), 16);
}

TEST(CachePolicy, FollowsAChangeOfTextAgainstAnyEarlierCounts) {
  const ModelConfig config = routing_shape(5, 32, 4);
  UsageCounts earlier(config);
  for (size_t layer = 1; layer < 5; ++layer) {
    for (size_t expert = 0; expert < 4; ++expert) earlier.add(layer, expert, UINT64_MAX);
  }
  CachePolicy policy(config, 16, earlier);
  for (int token = 0; token < 50; ++token) take_pass(policy, 5, each_of(0, 4));
  for (int token = 0; token < 12; ++token) take_pass(policy, 5, each_of(8, 4));
  EXPECT_EQ(take_pass(policy, 5, each_of(8, 4)), 16);
}

TEST(CachePolicy, ShrinkingKeepsWhatEarlierRunsUsedMost) {
  const ModelConfig config = routing_shape(2, 8, 3);
  UsageCounts earlier(config);
  earlier.add(1, 0, 5);
  earlier.add(1, 1, 9);
  CachePolicy policy(config, 3, earlier);
  take_turn(policy, 1, each_of(0, 3));
  EXPECT_THAT(policy.resize(1), ElementsAre(ExpertKey{1, 2}, ExpertKey{1, 0}));
}

TEST(CachePolicy, KeepsAnExpertWhoseTurnIsNearOverALikelierOne) {
  const ModelConfig config = routing_shape(10, 8, 1);
  CachePolicy policy(config, 2, UsageCounts(config));
  take_turn(policy, 2, each_of(0, 1));
  take_turn(policy, 1, each_of(0, 1));
  take_turn(policy, 1, each_of(0, 1));
  EXPECT_THAT(policy.resize(1), ElementsAre(ExpertKey{1, 0}));
}

TEST(CachePolicy, TheOrderOfArrivalChangesNothing) {
  const ModelConfig config = routing_shape(6, 64, 8);
  CachePolicy forward(config, 30, UsageCounts(config));
  CachePolicy backward = forward;
  for (const LayerTurn& turn : mixed_trace(config, 1, 1).turns) {
    forward.observe(turn.layer, turn.needed, turn.pass_rows);
    backward.observe(turn.layer, turn.needed, turn.pass_rows);
    for (size_t index = 0; index < turn.needed.size(); ++index) {
      forward.offer({turn.layer, turn.needed[index].expert});
      backward.offer({turn.layer, turn.needed[turn.needed.size() - 1 - index].expert});
    }
    for (uint32_t index = 0; index < 6 * 64; ++index) {
      ASSERT_EQ(forward.contains({index / 64, index % 64}), backward.contains({index / 64, index % 64}));
    }
  }
}

TEST(CachePolicy, WhatACacheAboveKeepsLeavesAndGetsNoSlot) {
  const ModelConfig config = routing_shape(2, 8, 3);
  CachePolicy policy(config, 2, UsageCounts(config));
  take_turn(policy, 1, each_of(0, 2));
  policy.observe(1, each_of(0, 4), 1, std::vector<uint32_t>{0, 3});
  EXPECT_FALSE(policy.contains({1, 0}) || policy.has_chosen({1, 0}) || policy.has_chosen({1, 3}));
  EXPECT_TRUE(policy.contains({1, 1}) && policy.has_chosen({1, 2}));
  EXPECT_FALSE(policy.offer({1, 2}).evicted);
}

// What the holder of the bytes relies on, under offers in any order, dropped offers and changes of size.
TEST(CachePolicy, ItsAnswersAccountForEverySlot) {
  size_t evictions = 0;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const auto below = [&](size_t bound) { return static_cast<uint32_t>(random.below(bound)); };
    const ModelConfig config = routing_shape(1 + below(5), 1 + below(12), 1);
    CachePolicy policy(config, seed % 20, UsageCounts(config));
    std::set<std::pair<uint32_t, uint32_t>> held;
    for (int turn = 0; turn < 60; ++turn) {
      const uint32_t layer = below(config.layers());
      std::set<uint32_t> experts;
      std::vector<ExpertDemand> needed;
      for (uint32_t draws = below(8); draws > 0; --draws) {
        const uint32_t expert = below(config.moe.experts);
        if (experts.insert(expert).second) needed.push_back({expert, 1 + below(4)});
      }
      policy.observe(layer, needed, 4);
      for (int offers = 0; offers < 8; ++offers) {
        const ExpertKey key{below(4) == 0 ? below(config.layers()) : layer, below(config.moe.experts)};
        const bool was_held = held.contains({key.layer, key.expert});
        ASSERT_EQ(policy.contains(key), was_held);
        const bool would_admit = policy.would_admit(key);
        const Admission admission = policy.offer(key);
        ASSERT_EQ(admission.admitted, would_admit);
        if (admission.evicted) {
          const ExpertKey gone = *admission.evicted;
          ASSERT_TRUE(admission.admitted && held.size() == policy.slots());
          ASSERT_FALSE(gone.layer == layer && experts.contains(gone.expert));
          ASSERT_EQ(held.erase({gone.layer, gone.expert}), 1);
          ++evictions;
        }
        ASSERT_TRUE(!admission.admitted || held.insert({key.layer, key.expert}).second);
      }
      if (below(10) == 0) {
        const size_t slots = below(20);
        const size_t to_keep = std::min(slots, held.size());
        for (const ExpertKey gone : policy.resize(slots)) ASSERT_EQ(held.erase({gone.layer, gone.expert}), 1);
        ASSERT_EQ(held.size(), to_keep);
      }
      ASSERT_EQ(policy.size(), held.size());
      ASSERT_LE(held.size(), policy.slots());
    }
  }
  EXPECT_GT(evictions, 1000);
}

TEST(CacheStudy, TheBaselinesGiveTheTextbookCounts) {
  RouteTrace trace{routing_shape(2, 8, 1)};
  for (const uint32_t expert : {7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1}) {
    trace.turns.push_back({1, 1, {{expert, 1}}});
  }
  EXPECT_DOUBLE_EQ(replay_lru(trace, 3).all, 8.0 / 20);
  EXPECT_DOUBLE_EQ(replay_layer_lru(trace, 3).all, 8.0 / 20);
  // One more than the usual 11, since expert 4 may be turned away.
  EXPECT_DOUBLE_EQ(replay_optimum(trace, 3).all, 12.0 / 20);
  EXPECT_EQ(replay_lru(trace, 0).all + replay_optimum(trace, 0).all, 0);
}

// `scripts/benchmark cache` takes a longer trace through every gigabyte.
TEST(CacheStudy, DecodeMeetsTheTargetsAtTheReleasedShape) {
  const ModelConfig config = released_config();
  const RouteTrace trace = decode_trace(config, 1, 128);
  for (const uint64_t gigabytes : {8, 12, 16, 20, 24, 25, 26, 27, 28, 32, 40, 48, 64, 80, 96, 112, 128}) {
    SCOPED_TRACE(gigabytes);
    const size_t slots = slots_in(config, gigabytes * kGigabyte);
    const double ours = replay_policy(trace, slots, UsageCounts(config)).all;
    const double lru = replay_lru(trace, slots).all;
    EXPECT_GE(ours, gigabytes < 16 ? 0.08 : 0.14);
    EXPECT_GE(ours, lru);
    EXPECT_GE(ours, replay_layer_lru(trace, slots).all);
    EXPECT_LT(ours, replay_optimum(trace, slots).all);
    EXPECT_EQ(lru == 0, gigabytes <= 25);
  }
}

TEST(CacheStudy, PromptsAndWidePassesLeaveItAheadOfLru) {
  const ModelConfig config = released_config();
  const RouteTrace trace = mixed_trace(config, 1, 1);
  for (const uint64_t gigabytes : {8, 16, 32, 64, 128}) {
    SCOPED_TRACE(gigabytes);
    const size_t slots = slots_in(config, gigabytes * kGigabyte);
    const HitRates ours = replay_policy(trace, slots, UsageCounts(config));
    EXPECT_GE(ours.one_row, gigabytes < 16 ? 0.08 : 0.14);
    for (const HitRates lru : {replay_lru(trace, slots), replay_layer_lru(trace, slots)}) {
      EXPECT_GT(ours.all, lru.all);
      EXPECT_GT(ours.one_row, lru.one_row);
    }
  }
}

}  // namespace
}  // namespace millrace
