// However the experts arrive, and whatever the drives do, a pass gives the right logits or a clear error.
#include <array>
#include <map>

#include "compute/cpu/cpu_backend.h"
#include "measure/emulation/emulated_drive.h"
#include "measure/synth/synth.h"
#include "model/model.h"
#include "storage/reading/expert_stream.h"
#include "support/checkpoints.h"
#include "support/files.h"

namespace millrace {
namespace {

struct LogitRecorder final : PassObserver {
  Table logits;
  void on_logits(size_t /*share*/, size_t /*position*/, std::span<const float> row) override {
    logits.emplace_back(row.begin(), row.end());
  }
};

struct Layout {
  size_t drives = 1;
  size_t copies = 1;
};

class Streaming : public ::testing::Test {
 protected:
  static constexpr size_t kExperts = 12;
  static constexpr size_t kLayers = 4;

  Streaming() {
    ModelConfig config = narrow_config(kLayers, kExperts);
    config.moe.experts_per_token = 3;
    config.moe.latent_width = config.moe.inner_width = 96;  // An expert then has four or five extents.
    synthesize_checkpoint(folder_.path(), {config});
    stored_ = open_stored_model(folder_.path());
    open(stored_.map, make_drives(*stored_.map), {}, {.read_ahead = 0});
    executor_ = std::make_unique<Executor>(stored_.config, stored_.catalogue, *store_, backend_);
    model_ = std::make_unique<Model>(stored_.config, *executor_);
    Random random(5);
    tokens_ = random_tokens(random, config, 7);
    expected_ = logits();
  }

  void open(std::shared_ptr<const WeightMap> map, std::vector<std::unique_ptr<Drive>> drives,
            const SchedulerOptions& scheduling, const StreamOptions& streaming) {
    store_ = std::make_unique<WeightStore>(stored_, std::move(map), std::move(drives), Cancellation::never(),
                                           scheduling, streaming, UsageCounts(stored_.config));
    if (!model_) return;
    model_->free_workspace();
    executor_->use_store(*store_);
  }

  std::shared_ptr<const WeightMap> striped(Layout layout) {
    constexpr std::array kRates = {13.6e9, 7.1e9, 7.1e9, 5.7e9};
    std::shared_ptr<const WeightMap>& map = maps_[{layout.drives, layout.copies}];
    if (!map) map = emulate_striping(stored_, std::span(kRates).first(layout.drives), layout.copies, {});
    return map;
  }

  // A prompt of four tokens, then one token a pass.
  Table logits() {
    Sequence sequence = model_->new_sequence();
    LogitRecorder recorder;
    for (size_t rows = 4; sequence.length() < tokens_.size(); rows = 1) {
      const SequenceRows share{&sequence, std::span(tokens_).subspan(sequence.length(), rows), rows};
      model_->forward({&share, 1}, recorder);
    }
    return recorder.logits;
  }

  TemporaryFolder folder_;
  StoredModel stored_;
  std::map<std::pair<size_t, size_t>, std::shared_ptr<const WeightMap>> maps_;
  CpuBackend backend_{2};
  std::unique_ptr<WeightStore> store_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Model> model_;
  Tokens tokens_;
  Table expected_;
};

TEST_F(Streaming, LogitsAreTheSameBitsForEveryLayoutCacheAndReadAhead) {
  for (const Layout layout : {Layout{1, 1}, Layout{4, 1}, Layout{3, 2}}) {
    for (const size_t cache_slots : {0, 2, 7, 36}) {
      for (const std::optional<size_t> read_ahead :
           {std::optional<size_t>(0), std::optional<size_t>(1), std::optional<size_t>(12), std::optional<size_t>()}) {
        SCOPED_TRACE(
            fmt::format("{} drives, {} slots, read-ahead {}", layout.drives, cache_slots, read_ahead.value_or(999)));
        open(striped(layout), make_drives(*striped(layout)), {}, {8, cache_slots, read_ahead});
        ASSERT_TRUE(same_bits(logits(), expected_));
        const ReadCounters counters = store_->experts.counters();
        if (cache_slots != 2) {
          EXPECT_EQ(counters.cache_hits > 0, cache_slots > 0);
        }
        if (read_ahead == 0U) {
          EXPECT_EQ(counters.experts_read_ahead, 0U);
        }
        for (const DriveCounters& drive : counters.drives) EXPECT_TRUE(drive.bytes_read > 0 || layout.copies > 1);
      }
    }
  }
}

TEST_F(Streaming, InjectedRoutesReplaceTheRoutersAndPerfectPredictionsWasteNothing) {
  const auto routes = [](size_t layer, size_t position) {
    return std::vector<uint32_t>{static_cast<uint32_t>(layer), 4, static_cast<uint32_t>(5 + position)};
  };
  model_->inject_routes({routes, routes});
  open(stored_.map, make_drives(*stored_.map), {}, {.read_ahead = kExperts});
  EXPECT_FALSE(same_bits(logits(), expected_));
  EXPECT_EQ(store_->experts.take_usage().at(2, 4), tokens_.size());
  EXPECT_GT(store_->experts.counters().experts_read_ahead, 0U);
  EXPECT_EQ(store_->experts.counters().bytes_read_in_vain, 0U);
}

using DriveFaults = Streaming;

DriveEmulation random_faults(Random& random) {
  const auto chance = [&] { return std::array{0.0, 0.0, 0.0, 0.01, 0.05, 0.3}.at(random.below(6)); };
  DriveEmulation emulation{
      .seed = random.next(), .faults = {chance(), chance(), chance(), chance(), chance() / 4}, .delay_seconds = 0.004};
  if (random.below(4) == 0) {
    emulation.reads_until_lost = random.below(60);
    emulation.hangs_when_lost = random.below(3) == 0;
  }
  return emulation;
}

TEST_F(DriveFaults, EndInTheRightLogitsOrAnErrorThatNamesTheDriveAndTheWeight) {
  const size_t seeds = fault_seeds(300);
  size_t recoveries = 0;
  size_t errors = 0;
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    const size_t drive_count = 1 + random.below(4);
    const Layout layout{drive_count, 1 + random.below(std::min<size_t>(drive_count, 2))};
    // One bad drive is what a second copy must survive.
    const bool one_bad_drive = random.below(2) == 0;
    const bool must_survive = one_bad_drive && layout.copies == 2;
    const size_t bad_drive = random.below(drive_count);
    std::vector<std::unique_ptr<Drive>> drives = make_drives(*striped(layout));
    for (size_t drive = 0; drive < drive_count; ++drive) {
      if (one_bad_drive && drive != bad_drive) continue;
      drives[drive] = std::make_unique<EmulatedDrive>(std::move(drives[drive]), random_faults(random));
    }
    size_t notices = 0;
    // A sound drive on a busy machine must not pass for hung where the run has to survive.
    const SchedulerOptions scheduling{[&](const std::string&) { ++notices; }, nullptr, 0.001,
                                      must_survive ? 600 : 0.05};
    open(striped(layout), std::move(drives), scheduling,
         {2 + random.below(8), random.below(2) * random.below(20),
          random.below(2) == 0 ? std::nullopt : std::optional(random.below(5))});

    const std::string error = error_of([&] { ASSERT_TRUE(same_bits(logits(), expected_)); });
    if (error == "no error") {
      recoveries += notices > 0 ? 1 : 0;
    } else {
      ++errors;
      ASSERT_FALSE(must_survive) << error;
      ASSERT_THAT(
          error,
          ::testing::ContainsRegex(
              "cannot read (expert [0-9]+ of layer [0-9]+|the embedding .*) from drive 'emulated drive [0-9]'.*; "));
    }
    store_.reset();
  }
  EXPECT_GE(recoveries, seeds / 5);
  EXPECT_GE(errors, seeds / 20);
}

}  // namespace
}  // namespace millrace
