#include "engine/memory_plan.h"

#include "base/random.h"
#include "base/units.h"
#include "engine/batch_plan.h"
#include "model/sequence.h"
#include "support/files.h"

namespace millrace {
namespace {

constexpr uint64_t kGB = 1'000'000'000;

// The released model's sizes, with no file behind them.
class Plan : public testing::Test {
 protected:
  MemoryPlan plan(uint64_t host_bytes, std::optional<uint64_t> cache_bytes = std::nullopt) const {
    return plan_memory(config_, shipped_, host_bytes, cache_bytes);
  }
  MemoryPlan gpu_plan(uint64_t host_bytes, uint64_t gpu_bytes, std::optional<uint64_t> cache_bytes = {}) const {
    return plan_memory(config_, packed_, {host_bytes, gpu_bytes}, cache_bytes);
  }

  // Adds up what the division holds, and leaves out the overheads.
  static void expect_within_budgets(const MemoryPlan& made, size_t positions, size_t rows, size_t sequences = 1) {
    const MemoryDivision division = made.division_for(positions, rows, sequences);
    const uint64_t state_bytes = kda_state_bytes(released_config());
    const TrunkLayout& trunk = division.trunk;
    const uint64_t host_bytes = 256 * kMiB + division.host_states * state_bytes + trunk.host_buffer_bytes +
                                trunk.read_ring_bytes() +
                                (division.expert_buffers + division.cache_slots) * made.bytes_per_slot;
    const uint64_t backend_bytes = made.trunk_bytes - trunk.streamed_bytes() + made.state_bytes +
                                   (sequences - 1 - division.host_states) * state_bytes +
                                   (division.host_states > 0 ? state_relay_bytes(released_config()) : 0) +
                                   positions * made.bytes_per_position + rows * made.bytes_per_row;
    EXPECT_GE(division.expert_buffers, 4U);
    if (!made.budgets.gpu_bytes) {
      EXPECT_LE(host_bytes + backend_bytes, made.budgets.host_bytes);
      return;
    }
    EXPECT_LE(host_bytes, made.budgets.host_bytes);
    EXPECT_LE(768 * kMiB + backend_bytes + trunk.upload_ring_bytes() +
                  (made.gpu_expert_buffers + division.gpu_cache_slots) * made.bytes_per_slot,
              *made.budgets.gpu_bytes);
  }

  const ModelConfig config_ = released_config();
  const Catalogue shipped_ = implied_catalogue(config_);
  const Catalogue packed_ = implied_catalogue(config_, MatrixForm::kPacked);
};

TEST_F(Plan, ABatchOfAnyWidthThatFitsStaysWithinTheBudgets) {
  Random random(7);
  size_t with_host_states = 0;
  for (size_t trial = 0; trial < 300; ++trial) {
    const uint64_t host_bytes = 6 * kGB + random.below(200 * kGB);
    const MemoryPlan made = trial % 3 == 0 ? plan(host_bytes) : gpu_plan(host_bytes, 8 * kGB + random.below(120 * kGB));
    const size_t positions = kPagePositions * (1 + random.below(30));
    const size_t sequences = choose_batch_sequences(config_, made, {1 + random.below(300), positions});
    SCOPED_TRACE(trial);
    expect_within_budgets(made, sequences * positions, sequences, sequences);
    expect_within_budgets(made, sequences * positions, made.rows_per_pass(sequences * positions, sequences), sequences);
    with_host_states += made.division_for(sequences * positions, sequences, sequences).host_states > 0 ? 1 : 0;
  }
  EXPECT_GT(with_host_states, 100U);
}

TEST_F(Plan, ABatchTakesTheCachesBeforeTheTrunk) {
  const MemoryPlan made = gpu_plan(70 * kGB, 96 * kGB);
  const auto division = [&](size_t sequences) {
    return made.division_for(sequences * kPagePositions, sequences, sequences);
  };
  EXPECT_LT(division(8).gpu_cache_slots, made.gpu_cache_slots);
  EXPECT_EQ(division(8).host_states, 0U);
  EXPECT_GT(division(100).host_states, 70U);
  EXPECT_LT(division(100).cache_slots, made.cache_slots / 2);
  EXPECT_TRUE(division(100).trunk.tiles.empty());
  EXPECT_EQ(division(256).cache_slots + division(256).gpu_cache_slots, 0U);
  EXPECT_GT(division(256).trunk.disk_bytes, 30 * kGB);
}

TEST_F(Plan, ABatchTakesTheTrunksMemoryOnlyWhereItReadsLessForIt) {
  EXPECT_GT(choose_batch_sequences(config_, gpu_plan(70 * kGiB, 24 * kGB), {}), 150U);
  EXPECT_EQ(choose_batch_sequences(config_, plan(400 * kGB), {}), kMostBatchSequences);

  // With few experts, a further row saves less than its state displaces.
  ModelConfig few = config_;
  few.moe.experts = few.moe.experts_per_token = 1;
  const MemoryPlan made = plan_memory(few, implied_catalogue(few), 120 * kGB);
  const size_t sequences = choose_batch_sequences(few, made, {});
  EXPECT_GT(sequences, 8U);
  EXPECT_TRUE(made.fits(200 * kPagePositions, 100, 100));
  EXPECT_LT(made.division_for(sequences * kPagePositions, sequences, sequences).trunk.disk_bytes, 2 * kGB);
}

TEST_F(Plan, KnowsTheReleasedSizes) {
  const MemoryPlan roomy = plan(200 * kGB);
  EXPECT_EQ(format_bytes(roomy.trunk_bytes), "111 GB");
  EXPECT_EQ(roomy.bytes_per_position, 24U * (512 + 64) * 4);
  EXPECT_EQ(kda_state_bytes(config_), 69U * 96 * 128 * (128 + 3 * 3) * 4);
}

TEST_F(Plan, AServersRequestsAreWithinTheBudget) {
  for (const uint64_t budget_bytes : {plan(8 * kGB).minimum.host_bytes, 8 * kGB, 64 * kGB, 2000 * kGB}) {
    const MemoryPlan plain = plan(budget_bytes);
    MemoryPlan serving = plain;
    add_requests_to(serving, config_, shipped_);
    EXPECT_EQ(serving.extras.request_bytes > 0, budget_bytes > plain.minimum.host_bytes);
    EXPECT_EQ(serving.minimum.host_bytes, plain.minimum.host_bytes);
    EXPECT_TRUE(serving.fits(serving.most_positions(), 1));
    EXPECT_FALSE(serving.fits(serving.most_positions() + 1, 1));
    serving.budgets.host_bytes -= serving.extras.request_bytes;
    expect_within_budgets(serving, 1, 1);
    expect_within_budgets(serving, serving.most_positions(), 1);
  }
}

TEST_F(Plan, TooLittleMemoryIsRefusedWithAMinimumThatWorks) {
  const std::string error = error_of([&] { plan(2 * kGB); });
  ASSERT_THAT(error,
              testing::MatchesRegex("this model needs at least 4\\... GB of memory and the budget is 2.00 GB;.*"));
  const uint64_t stated_bytes = parse_bytes(error.substr(error.find("4."), 7));
  EXPECT_GE(plan(stated_bytes).minimum.host_bytes, stated_bytes - kGB / 100);
  EXPECT_THAT(error_of([&] { plan(0); }), HasSubstr("at least 4."));
  EXPECT_THAT(error_of([&] { gpu_plan(64 * kGB, 2 * kGB); }), HasSubstr("of GPU memory and the budget is 2.00 GB"));
  EXPECT_THAT(error_of([&] { gpu_plan(kGB / 2, 24 * kGB); }), HasSubstr("of memory and the budget is 500 MB"));
}

TEST_F(Plan, TheMinimumRunsOnePageARowAtATime) {
  const MemoryPlan tight = plan(plan(8 * kGB).minimum.host_bytes);
  EXPECT_EQ(tight.rows_per_pass(1), 1U);
  EXPECT_EQ(tight.rows_per_pass(kPagePositions), 1U);
  EXPECT_THAT(error_of([&] { tight.rows_per_pass(kPagePositions + 1); }),
              AllOf(HasSubstr("a context of 129 tokens needs"), HasSubstr("; shorten it")));
}

TEST_F(Plan, NeverPromisesMoreThanThereIs) {
  const MemoryBudgets cpu_least = plan(8 * kGB).minimum;
  const MemoryBudgets gpu_least = gpu_plan(8 * kGB, 8 * kGB).minimum;
  Random random(1);
  const auto any_size = [&] { return random.below(uint64_t{1} << (20 + random.below(22))); };
  for (size_t trial = 0; trial < 120; ++trial) {
    SCOPED_TRACE(trial);
    const uint64_t spare_bytes = any_size();
    const auto cache_bytes = trial % 3 == 0 ? std::optional(random.below(spare_bytes / 2 + 1)) : std::nullopt;
    const MemoryPlan made =
        trial % 2 == 0 ? plan(cpu_least.host_bytes + spare_bytes, cache_bytes)
                       : gpu_plan(gpu_least.host_bytes + spare_bytes, *gpu_least.gpu_bytes + any_size(), cache_bytes);
    for (const size_t positions : {100, 5000, 100'000}) {
      if (positions > 100 && error_of([&] { made.rows_per_pass(positions); }) != "no error") break;
      expect_within_budgets(made, positions, 1);
      expect_within_budgets(made, positions, made.rows_per_pass(positions));
    }
  }
}

TEST_F(Plan, TheTrunkComesBeforeTheCache) {
  for (const uint64_t gigabytes : {8, 32, 64, 112}) {
    const MemoryPlan made = plan(gigabytes * kGB);
    EXPECT_EQ(made.cache_slots, 0U);
    EXPECT_GE(made.trunk_bytes - made.trunk.disk_bytes, (gigabytes - 4) * kGB);
  }
  const MemoryPlan roomy = plan(128 * kGB);
  EXPECT_EQ(roomy.trunk, TrunkLayout());
  EXPECT_GT(roomy.cache_slots * roomy.bytes_per_slot, 13 * kGB);
}

TEST_F(Plan, EveryLayerStreamsAboutItsShare) {
  const MemoryPlan made = plan(100 * kGB);
  const double share = ratio(made.trunk.disk_bytes, made.terms.wide_bytes);
  double lead_bytes = 0;
  auto tile = made.trunk.tiles.begin();
  for (size_t index = 0; index < made.terms.wide.size(); ++index) {
    const StoredMatrix& matrix = made.terms.wide[index];
    for (; tile != made.trunk.tiles.end() && tile->matrix == index; ++tile)
      lead_bytes += static_cast<double>(tile->rows * matrix.shape.row_bytes());
    lead_bytes -= share * static_cast<double>(matrix.value_bytes());
    ASSERT_LE(std::abs(lead_bytes), made.terms.tile_bytes) << matrix.name;
  }
}

TEST_F(Plan, AContextTakesFromTheCacheAndThenFromTheTrunk) {
  const MemoryPlan made = plan(128 * kGB);
  EXPECT_EQ(made.cache_slots_for(4096, 1), made.cache_slots);
  EXPECT_LT(made.cache_slots_for(100'000, 1), made.cache_slots - 250);
  EXPECT_EQ(made.division_for(100'000, 1).trunk, TrunkLayout());
  EXPECT_GT(made.rows_per_pass(4096), 15'000U);
  EXPECT_LT(made.rows_per_pass(100'000), made.rows_per_pass(4096));
  EXPECT_EQ(made.cache_slots_for(4096, made.rows_per_pass(4096)), 0U);

  EXPECT_EQ(made.rows_per_pass(config_.max_positions), 8192U);
  EXPECT_GT(made.division_for(config_.max_positions, 1).trunk.disk_bytes, 40 * kGB);
  EXPECT_THAT(error_of([&] { plan(32 * kGB).rows_per_pass(config_.max_positions); }),
              HasSubstr("a context of 1048576 tokens needs 58.0 GB"));
}

TEST_F(Plan, AGrowingContextSeldomMovesTheTrunk) {
  const MemoryPlan made = plan(32 * kGB);
  size_t moves = 0;
  TrunkLayout layout = made.trunk;
  for (size_t positions = 1; positions < 100'000; positions += 500) {
    const TrunkLayout next = made.division_for(positions, 1).trunk;
    moves += std::exchange(layout, next) == next ? 0 : 1;
  }
  EXPECT_EQ(moves, 5U);
}

TEST_F(Plan, AChosenCacheNeverGivesWay) {
  const MemoryPlan chosen = plan(134 * kGB, 16 * kGB);
  EXPECT_EQ(chosen.cache_slots_for(4096, chosen.rows_per_pass(4096)), 911U);
  EXPECT_GT(plan(134 * kGB, 32 * kGB).trunk.disk_bytes, 10 * kGB);
  EXPECT_THAT(error_of([&] { plan(32 * kGB, 24 * kGB).rows_per_pass(100'000); }), HasSubstr("lower --cache"));
  EXPECT_THAT(error_of([&] { plan(32 * kGB, 32 * kGB); }), HasSubstr("an expert cache of 32.0 GB does not fit"));
}

TEST_F(Plan, WithTheTrunkOnAGpuTheHostIsNearlyAllCache) {
  const MemoryPlan made = gpu_plan(70 * kGiB, 96 * kGB);
  EXPECT_EQ(made.trunk, TrunkLayout());
  EXPECT_GT(ratio(made.cache_slots * made.bytes_per_slot, 70 * kGiB), 0.97);
  EXPECT_GT(made.gpu_cache_slots * made.bytes_per_slot, 8 * kGB);
  // A prompt borrows a layer's buffers from one cache, and its rows from the other.
  const MemoryDivision prompt = made.division_for(8192, 8192);
  EXPECT_GE(prompt.expert_buffers, config_.moe.experts);
  EXPECT_EQ(prompt.expert_buffers + prompt.cache_slots, made.expert_buffers + made.cache_slots);
  EXPECT_LT(prompt.gpu_cache_slots, made.gpu_cache_slots - 250);
}

TEST_F(Plan, NoCacheMeansNoneOnEitherSide) {
  const MemoryPlan made = gpu_plan(70 * kGiB, 139 * kGiB, 0);
  EXPECT_EQ(made.cache_slots + made.gpu_cache_slots + made.gpu_cache_slots_for(512, 512), 0U);
  EXPECT_GE(made.rows_per_pass(8192), 8192U);
  EXPECT_EQ(made.division_for(8192, 8192).trunk, TrunkLayout());
}

TEST_F(Plan, ASmallGpuLeansOnTheHostAndThenOnTheDrives) {
  const MemoryPlan roomy = gpu_plan(128 * kGB, 24 * kGB);
  EXPECT_GT(roomy.trunk_bytes - roomy.trunk.streamed_bytes(), 19 * kGB);
  EXPECT_EQ(roomy.trunk.disk_bytes + roomy.gpu_cache_slots, 0U);
  EXPECT_GT(roomy.cache_slots * roomy.bytes_per_slot, 55 * kGB);

  const MemoryPlan tight = gpu_plan(32 * kGB, 24 * kGB);
  EXPECT_GT(tight.trunk.host_bytes, 28 * kGB);
  EXPECT_EQ(tight.trunk.streamed_bytes(), roomy.trunk.streamed_bytes());
  EXPECT_EQ(tight.cache_slots, 0U);
}

}  // namespace
}  // namespace millrace
