// The experts' way to a backend with a Link: its pipeline, its cache, and what failures leave behind.
#include <atomic>
#include <map>

#include "compute/executor/expert_relay.h"
#include "measure/synth/synth.h"
#include "model/model.h"
#include "storage/reading/expert_stream.h"
#include "support/backends.h"
#include "support/checkpoints.h"
#include "support/fake_gpu.h"
#include "support/files.h"

namespace millrace {
namespace {

constexpr size_t kLayers = 5;
constexpr size_t kExperts = 12;
constexpr size_t kRoutedExperts = 3;
constexpr size_t kAllExperts = (kLayers - 1) * kExperts;

struct Recorder final : PassObserver {
  std::function<void()> after_layer;
  Table logits;

  void on_layer(const LayerReport& /*report*/) override {
    if (after_layer) after_layer();
  }
  void on_logits(size_t /*share*/, size_t /*position*/, std::span<const float> row) override {
    logits.emplace_back(row.begin(), row.end());
  }
};

// Fails every read once none are left.
class BreakableDrive final : public Drive {
 public:
  BreakableDrive(std::unique_ptr<Drive> real, std::shared_ptr<std::atomic<int64_t>> reads_left)
      : real_(std::move(real)), reads_left_(std::move(reads_left)) {}

  std::string_view method() const override { return "breakable"; }
  void submit(DriveRead read) override {
    if ((*reads_left_)-- <= 0) read.done = [done = read.done](int64_t /*result*/) { done(-EIO); };
    real_->submit(std::move(read));
  }

 private:
  std::unique_ptr<Drive> real_;
  std::shared_ptr<std::atomic<int64_t>> reads_left_;
};

class RelayRig : public testing::Test {
 protected:
  void load(const BackendKind& kind) {
    ModelConfig config = narrow_config(kLayers, kExperts);
    config.moe.experts_per_token = kRoutedExperts;
    config.moe.latent_width = config.moe.inner_width = 96;  // A guess is then uploaded in several pieces.
    synthesize_checkpoint(folder_.path(), {config});
    stored_ = open_stored_model(folder_.path());
    expert_bytes_ = expert_layout(config.moe).size_bytes;
    backend_ = kind.make(1, cancellation_);
    open({.read_ahead = 0});
    executor_ = std::make_unique<Executor>(stored_.config, stored_.catalogue, *store_, *backend_);
    model_ = std::make_unique<Model>(stored_.config, *executor_);
    Random random(5);
    tokens_ = random_tokens(random, config, 12);
    expected_ = logits(tokens_.size());
  }

  void open(const StreamOptions& streaming) {
    std::vector<std::unique_ptr<Drive>> drives = make_drives(*stored_.map);
    drives.front() = std::make_unique<BreakableDrive>(std::move(drives.front()), reads_left_);
    store_ = std::make_unique<WeightStore>(stored_, stored_.map, std::move(drives), cancellation_, SchedulerOptions{},
                                           streaming, UsageCounts(stored_.config));
    if (!model_) return;
    model_->free_workspace();
    executor_->use_store(*store_);
  }

  // A prompt of `rows` tokens, then one token a pass.
  Table logits(size_t rows = 4) {
    Sequence sequence = model_->new_sequence();
    Recorder recorder;
    recorder.after_layer = after_layer_;
    for (; sequence.length() < tokens_.size(); rows = 1) {
      if (before_pass_) before_pass_();
      const SequenceRows share{&sequence, std::span(tokens_).subspan(sequence.length(), rows), rows};
      model_->forward({&share, 1}, recorder);
    }
    return recorder.logits;
  }

  ReadCounters counters_of_a_run(size_t rows = 4) {
    const ReadCounters before = store_->experts.counters();
    EXPECT_TRUE(same_bits(logits(rows), expected_));
    return store_->experts.counters() - before;
  }

  // Each run of tokens takes other experts than the one before, and the predictions are right.
  void inject_rotating_routes(size_t run_tokens = 1) {
    const auto routes = [=](size_t /*layer*/, size_t position) {
      const auto first = static_cast<uint32_t>(position / run_tokens * kRoutedExperts % kExperts);
      return std::vector<uint32_t>{first, first + 1, first + 2};
    };
    model_->inject_routes({routes, routes});
    expected_ = logits();
  }

  const CachePolicy& gpu_cache() { return dynamic_cast<ExpertRelay&>(executor_->experts()).gpu_policy(); }

  size_t experts_in_both_caches() {
    size_t count = 0;
    for (uint32_t index = 0; index < kLayers * kExperts; ++index) {
      const ExpertKey key{static_cast<uint32_t>(index / kExperts), static_cast<uint32_t>(index % kExperts)};
      count += gpu_cache().contains(key) && store_->experts.cache_policy().contains(key) ? 1 : 0;
    }
    return count;
  }

  TemporaryFolder folder_;
  Cancellation cancellation_;
  std::shared_ptr<std::atomic<int64_t>> reads_left_ = std::make_shared<std::atomic<int64_t>>(INT64_MAX);
  StoredModel stored_;
  uint64_t expert_bytes_ = 0;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<WeightStore> store_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Model> model_;
  Tokens tokens_;
  Table expected_;
  std::function<void()> before_pass_;
  std::function<void()> after_layer_;
};

class Relay : public RelayRig, public testing::WithParamInterface<BackendKind> {
 protected:
  Relay() { load(GetParam()); }
};

std::vector<BackendKind> kinds_with_a_link() {
  std::vector<BackendKind> kinds = backend_kinds();
  std::erase_if(kinds, [](const BackendKind& kind) { return !kind.has_link; });
  return kinds;
}

INSTANTIATE_TEST_SUITE_P(, Relay, testing::ValuesIn(kinds_with_a_link()), testing::PrintToStringParamName());

TEST_P(Relay, LogitsAreTheSameBitsForAnyCachesBuffersAndPasses) {
  after_layer_ = [&] { ASSERT_EQ(experts_in_both_caches(), 0U); };
  ReadCounters total;
  for (uint64_t seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto slots = [&] { return std::array<size_t, 5>{0, 1, 7, 20, kAllExperts}.at(random.below(5)); };
    if (auto* fake = dynamic_cast<FakeGpu*>(backend_.get())) fake->link()->denials = random.below(3) * random.below(9);
    open({1 + random.below(2) * random.below(30), slots(),
          random.below(2) == 0 ? std::nullopt : std::optional(random.below(5)), 1 + random.below(12), slots()});
    const ReadCounters counters = counters_of_a_run(1 + random.below(tokens_.size()));
    ASSERT_FALSE(HasFailure());
    EXPECT_EQ(counters.expert_bytes_uploaded, (counters.experts_needed - counters.gpu_cache_hits) * expert_bytes_);
    EXPECT_EQ(counters.expert_bytes_read, (counters.experts_needed - counters.cache_hits) * expert_bytes_);
    total = total + counters;
  }
  // Every path was taken.
  EXPECT_GT(total.cache_hits, total.gpu_cache_hits);
  for (const uint64_t count : {total.gpu_cache_hits, total.bytes_uploaded_early, total.bytes_uploaded_in_vain,
                               total.expert_bytes_downloaded}) {
    EXPECT_GT(count, 0U);
  }
}

TEST_P(Relay, TwoCachesThatTogetherFitEveryExpertReadNoneTwice) {
  // Experts that come back, so that they displace others on the GPU.
  inject_rotating_routes(3);
  // One layer's exchange needs room to spare.
  open({.cache_slots = kAllExperts - 20 + kRoutedExperts, .gpu_cache_slots = 20});
  EXPECT_EQ(counters_of_a_run(1).expert_bytes_read, kAllExperts * expert_bytes_);
  const ReadCounters warm = counters_of_a_run(1);
  EXPECT_EQ(warm.hit_rate(), 1);
  EXPECT_GT(warm.expert_bytes_downloaded, 0U);
  EXPECT_EQ(gpu_cache().size() + store_->experts.cache_policy().size(), kAllExperts);
}

TEST_P(Relay, ACacheThatShrinksFreesItsMemoryAndHandsItsExpertsDown) {
  inject_rotating_routes();
  open({.cache_slots = kAllExperts, .gpu_cache_slots = kAllExperts});
  counters_of_a_run();
  ASSERT_EQ(gpu_cache().size(), kAllExperts);
  for (const size_t slots : {31, 5, 40, 0, 48}) {
    SCOPED_TRACE(slots);
    executor_->experts().limit_gpu_cache(slots);
    EXPECT_LE(gpu_cache().size(), slots);
    const ReadCounters counters = counters_of_a_run();
    EXPECT_EQ(counters.hit_rate(), 1);
    EXPECT_EQ(gpu_cache().size(), slots);
    EXPECT_EQ(experts_in_both_caches(), 0U);
  }
}

TEST_P(Relay, WellPredictedExpertsAreUploadedBeforeTheirLayerRoutes) {
  inject_rotating_routes();
  open({.cache_slots = kAllExperts, .gpu_buffers = 12});
  counters_of_a_run();
  const ReadCounters warm = counters_of_a_run(1);
  EXPECT_GT(warm.bytes_uploaded_early, 0U);
  EXPECT_EQ(warm.bytes_uploaded_in_vain, 0U);

  open({.cache_slots = kAllExperts, .read_ahead = 0, .gpu_buffers = 12});
  counters_of_a_run();
  EXPECT_EQ(counters_of_a_run(1).bytes_uploaded_early, 0U);
}

TEST_P(Relay, AReadErrorAnywhereLeavesEverythingUsable) {
  for (int64_t good_reads = 0; good_reads < 40; good_reads += 2) {
    SCOPED_TRACE(good_reads);
    open({6, 5, std::nullopt, 4, 6});
    *reads_left_ = good_reads;
    EXPECT_THAT(error_of([&] { logits(); }), HasSubstr("cannot read"));
    *reads_left_ = INT64_MAX;
    ASSERT_TRUE(same_bits(logits(), expected_));
  }
}

TEST_P(Relay, ACancellationAtAnyLayerLeavesEverythingUsable) {
  open({6, 5, std::nullopt, 6, 6});
  for (size_t last_layer = 0; last_layer < 3 * kLayers; ++last_layer) {
    size_t layers = 0;
    after_layer_ = [&] {
      if (layers++ == last_layer) cancellation_.request();
    };
    EXPECT_THROW(logits(), Cancelled);
    cancellation_.clear();
    ASSERT_TRUE(same_bits(logits(), expected_));
  }
}

// What only the fake can show.
class FakeRelay : public RelayRig {
 protected:
  FakeRelay() {
    load({"FakeGpu", false, [](size_t threads, const Cancellation& cancellation) {
            return std::make_unique<FakeGpu>(threads, cancellation);
          }});
  }
  ~FakeRelay() override { link().on_call = nullptr; }

  FakeLink& link() { return *dynamic_cast<FakeGpu&>(*backend_).link(); }

  std::map<std::string, size_t> calls_of_a_run(size_t rows) {
    std::map<std::string, size_t> calls;
    link().on_call = [&](std::string_view call) { ++calls[std::string(call)]; };
    counters_of_a_run(rows);
    link().on_call = nullptr;
    return calls;
  }
};

TEST_F(FakeRelay, LayersWhoseExpertsAreAllOnTheGpuMakeOneReadBackAndOneBatch) {
  open({.gpu_cache_slots = kAllExperts});
  counters_of_a_run(1);
  counters_of_a_run(1);
  auto calls = calls_of_a_run(1);
  EXPECT_EQ(calls["route"], tokens_.size() * (kLayers - 1));
  EXPECT_EQ(calls["run_experts"], calls["route"]);
  EXPECT_EQ(calls["start_upload"], 0U);
}

TEST_F(FakeRelay, AnExpertThatIsNeededWhileItIsHandedDownWaitsForItsBytes) {
  // The spare slot keeps expert 5 of the last layer, until the layer before takes it in the pass that needs 5 again.
  const auto routes = [&](size_t layer, size_t position) {
    const bool is_last = position + 1 == tokens_.size();
    const bool is_unusual = (layer == kLayers - 1 && position == 0) || (layer >= kLayers - 2 && is_last);
    return std::vector<uint32_t>{0, 1, is_unusual ? 5U : 2U};
  };
  model_->inject_routes({routes, routes});
  expected_ = logits(1);
  link().downloads_linger = true;
  open({.cache_slots = 4, .read_ahead = 0, .gpu_cache_slots = (kLayers - 1) * kRoutedExperts + 1});
  const ReadCounters counters = counters_of_a_run(1);
  EXPECT_EQ(counters.cache_hits - counters.gpu_cache_hits, 1U);
}

TEST_F(FakeRelay, NoPassPinsMemory) {
  open({.buffers = 24, .cache_slots = 9, .read_ahead = 0, .gpu_cache_slots = 7});
  uint64_t pinned_bytes = 0;
  executor_->experts().pin_buffers([&](uint64_t done_bytes, uint64_t /*total_bytes*/) { pinned_bytes = done_bytes; });
  EXPECT_EQ(pinned_bytes, 33 * store_->experts.pool().buffer_bytes());
  EXPECT_EQ(calls_of_a_run(4)["pin"], 0U);
}

TEST_F(FakeRelay, FewBuffersServeAWidePassWithoutTakingMore) {
  link().denials = 50;
  open({.buffers = 2, .read_ahead = 0, .gpu_buffers = 12});
  EXPECT_EQ(calls_of_a_run(tokens_.size())["pin"], 2U);
}

TEST_F(FakeRelay, TheCacheTakesNoMoreMemoryThanItsLimitOrThanIsFree) {
  open({.gpu_cache_slots = 40});
  counters_of_a_run();
  const uint64_t slot_bytes = GpuExpertCache::bytes_per_slot(stored_.config);
  const uint64_t full_bytes = link().allocated_bytes;
  executor_->experts().limit_gpu_cache(10);
  EXPECT_EQ(link().allocated_bytes, full_bytes - 30 * slot_bytes);

  Sequence sequence = model_->new_sequence();
  Recorder recorder;
  const SequenceRows share{&sequence, std::span(tokens_).first(1)};
  model_->forward({&share, 1}, recorder);
  link().memory_bytes = link().allocated_bytes + 5 * slot_bytes;
  executor_->experts().limit_gpu_cache(40);
  model_->forward({&share, 1}, recorder);
  EXPECT_EQ(gpu_cache().slots(), 15U);
}

TEST_F(FakeRelay, AFailureOfAnyCallLeavesEverythingUsable) {
  size_t passes = 0;
  before_pass_ = [&] { executor_->experts().limit_gpu_cache(++passes % 3 == 0 ? 3 : 8); };
  for (const std::string_view failing : {"start_upload", "start_download", "run_experts", "copy", "allocate", "pin"}) {
    for (size_t good_calls = 0; good_calls < 12; ++good_calls) {
      SCOPED_TRACE(fmt::format("{} after {}", failing, good_calls));
      open({6, 7, std::nullopt, 6, 8});
      size_t calls = 0;
      link().on_call = [&](std::string_view call) {
        if (call == failing && calls++ == good_calls) fail("the GPU failed");
      };
      EXPECT_EQ(error_of([&] { logits(); }), "the GPU failed");
      link().on_call = nullptr;
      ASSERT_TRUE(same_bits(logits(), expected_));
      ASSERT_EQ(experts_in_both_caches(), 0U);
    }
  }
}

TEST_F(FakeRelay, AGpuThatStopsAnsweringEmptiesBothCaches) {
  open({6, 10, std::nullopt, 6, 8});
  counters_of_a_run();
  after_layer_ = [&] { link().is_lost = true; };
  EXPECT_THAT(error_of([&] { logits(); }), HasSubstr("the GPU is lost"));
  EXPECT_EQ(gpu_cache().size() + store_->experts.cache_policy().size(), 0U);

  after_layer_ = nullptr;
  link().is_lost = false;
  counters_of_a_run();
  EXPECT_EQ(gpu_cache().size(), 8U);
}

}  // namespace
}  // namespace millrace
