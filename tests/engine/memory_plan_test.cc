#include "engine/memory_plan.h"

#include "base/units.h"
#include "model/sequence.h"
#include "support/files.h"

namespace millrace {
namespace {

constexpr uint64_t kGB = 1'000'000'000;

// The released model's sizes, with no file behind them.
class Plan : public testing::Test {
 protected:
  Plan() {
    std::vector<TensorSpec> tensors = outer_tensors(config_);
    for (size_t layer = 0; layer < config_.layers(); ++layer) {
      for (const TensorSpec& tensor : layer_tensors(config_, layer)) tensors.push_back(tensor);
    }
    for (const TensorSpec& tensor : tensors) {
      catalogue_.trunk[tensor.name] = {tensor.type, tensor.shape, {0, 0, tensor.size_bytes()}};
    }
  }

  MemoryPlan plan(uint64_t available_bytes) const { return plan_memory(config_, catalogue_, available_bytes); }

  uint64_t least_accepted_bytes() const {
    uint64_t refused = 0;
    uint64_t accepted = 1000 * kGB;
    while (refused + 1 < accepted) {
      const uint64_t middle = (refused + accepted) / 2;
      (error_of([&] { plan(middle); }) == "no error" ? accepted : refused) = middle;
    }
    return accepted;
  }

  const ModelConfig config_ = released_config();
  Catalogue catalogue_;
};

TEST_F(Plan, KnowsTheReleasedSizes) {
  const MemoryPlan roomy = plan(200 * kGB);
  EXPECT_EQ(format_bytes(roomy.trunk_bytes), "111 GB");
  EXPECT_EQ(roomy.bytes_per_position, 24U * (512 + 64) * 4);
  EXPECT_EQ(kda_state_bytes(config_), 69U * 96 * 128 * (128 + 3 * 3) * 4);
}

TEST_F(Plan, TooLittleMemoryIsRefusedWithTheMinimum) {
  const std::string minimum = "at least " + format_bytes(least_accepted_bytes());
  EXPECT_THAT(error_of([&] { plan(64 * kGB); }), AllOf(HasSubstr(minimum), HasSubstr("111 GB for its trunk"),
                                                       HasSubstr("64.0 GB is available; close other programs")));
  EXPECT_THAT(error_of([&] { plan(0); }), HasSubstr(minimum));
}

TEST_F(Plan, TheMinimumRunsOnePageARowAtATime) {
  const MemoryPlan tight = plan(least_accepted_bytes());
  EXPECT_EQ(tight.rows_per_pass(1), 1U);
  EXPECT_EQ(tight.rows_per_pass(kPagePositions), 1U);
  EXPECT_THAT(error_of([&] { tight.rows_per_pass(kPagePositions + 1); }),
              AllOf(HasSubstr("a context of 129 tokens needs"), HasSubstr("; shorten it")));
}

TEST_F(Plan, NeverPromisesMoreThanThereIs) {
  const uint64_t least_bytes = least_accepted_bytes();
  for (uint64_t spare_bytes = 1; spare_bytes < 4000 * kGB; spare_bytes *= 3) {
    const MemoryPlan made = plan(least_bytes + spare_bytes);
    const uint64_t fixed_bytes = made.trunk_bytes + 2 * kda_state_bytes(config_) +
                                 (made.expert_buffers + made.cache_slots_beside(100, made.rows_per_pass(100))) *
                                     expert_layout(config_.moe).size_bytes;
    EXPECT_GE(made.expert_buffers, 1U);
    EXPECT_LE(fixed_bytes + 100 * made.bytes_per_position + made.rows_per_pass(100) * made.bytes_per_row,
              least_bytes + spare_bytes);
  }
}

TEST_F(Plan, OnlyTheDefaultCacheGivesWayToALongPrompt) {
  const MemoryPlan by_default = plan(134 * kGB);
  EXPECT_GT(by_default.rows_per_pass(100'000), 15'000U);
  EXPECT_EQ(by_default.cache_slots_beside(100'000, by_default.rows_per_pass(100'000)), 0U);
  EXPECT_EQ(by_default.cache_slots_beside(4096, 4096), by_default.cache_slots);
  EXPECT_GT(by_default.cache_slots, 500U);

  const MemoryPlan chosen = plan_memory(config_, catalogue_, 134 * kGB, 16 * kGB);
  EXPECT_EQ(chosen.cache_slots_beside(4096, chosen.rows_per_pass(4096)), 911U);
  EXPECT_THAT(error_of([&] { chosen.rows_per_pass(100'000); }), HasSubstr("lower --cache"));
  EXPECT_THAT(error_of([&] { plan_memory(config_, catalogue_, 134 * kGB, 32 * kGB); }),
              HasSubstr("an expert cache of 32.0 GB does not fit"));
}

TEST_F(Plan, ALongerContextLeavesFewerRowsAndAtLastNone) {
  const MemoryPlan made = plan(128 * kGB);
  EXPECT_GT(made.rows_per_pass(4096), 4096U);
  EXPECT_LT(made.rows_per_pass(100'000), made.rows_per_pass(4096));
  EXPECT_THAT(error_of([&] { made.rows_per_pass(config_.max_positions); }),
              HasSubstr("a context of 1048576 tokens needs 58.0 GB"));
  EXPECT_GE(plan(256 * kGB).rows_per_pass(config_.max_positions), 1U);
}

}  // namespace
}  // namespace millrace
