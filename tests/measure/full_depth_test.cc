#include "measure/full_depth.h"

#include <gtest/gtest.h>

#include "measure/prediction.h"
#include "support/checkpoints.h"
#include "support/fake_gpu.h"
#include "support/files.h"

namespace millrace {
namespace {

// The released depth at small widths, on the fake GPU or on the CPU.
class FullDepth : public testing::TestWithParam<bool> {
 protected:
  static constexpr size_t kExperts = 48;

  static ModelConfig config() {
    ModelConfig config = narrow_config(93, kExperts);
    config.hidden_width = 64;
    config.moe.experts_per_token = 4;
    return config;
  }

  static FullDepthCase shortened(std::string_view name) {
    const std::vector<FullDepthCase> cases = full_depth_cases();
    FullDepthCase settings = *std::find_if(cases.begin(), cases.end(), [&](auto& each) { return each.name == name; });
    if (settings.memory_bytes) settings.memory_bytes = kGiB;
    if (settings.gpu_memory_bytes) settings.gpu_memory_bytes = 2 * kGiB;
    settings.prompt_tokens = std::min<size_t>(settings.prompt_tokens, 10);
    settings.warm_up_tokens = std::min<size_t>(settings.warm_up_tokens, 3);
    settings.decode_tokens = std::min<size_t>(settings.decode_tokens, 3);
    return settings;
  }

  bool on_gpu() const { return GetParam(); }

  EngineOptions engine_options() {
    EngineOptions options{.device = "cpu", .threads = 1};
    if (!on_gpu()) return options;
    options.make_backend = [this](size_t threads, const Cancellation& cancellation) {
      auto gpu = std::make_unique<FakeGpu>(threads, cancellation);
      link_ = gpu->link();
      return gpu;
    };
    return options;
  }

  const uint64_t expert_bytes_ = expert_layout(config().moe).size_bytes;
  FakeLink* link_ = nullptr;  // The latest.
  std::string statuses_;
  FullDepthBenchmark benchmark_{engine_options(),
                                {.config = config(), .pool_bytes = 100 * expert_bytes_},
                                Cancellation::never(),
                                {[this](const std::string& line) { statuses_ += line + "\n"; },
                                 [](const std::string&) { return ByteProgress(); }}};
};

TEST_P(FullDepth, WithoutACacheEveryExpertIsReadAndUploaded) {
  const FullDepthResult result = benchmark_.run(shortened("uncached"));
  const ReadCounters& reads = result.phase.stats.reads;
  const uint64_t needed_bytes = expert_bytes_ * 3 * 92 * 4;
  EXPECT_EQ(reads.cache_hits, 0);
  EXPECT_EQ(reads.expert_bytes_read, needed_bytes);
  EXPECT_EQ(reads.expert_bytes_uploaded, on_gpu() ? needed_bytes : 0);
  EXPECT_DOUBLE_EQ(result.phase.floor.read_seconds, static_cast<double>(needed_bytes) / 33.5e9);
  EXPECT_EQ(result.token_seconds.size(), 3);
  EXPECT_THAT(statuses_, HasSubstr("tokens/s so far"));
  if (!on_gpu()) return;
  EXPECT_DOUBLE_EQ(result.phase.floor.link_seconds * benchmark_.ceilings().link_bytes_per_second, needed_bytes);
  EXPECT_GE(link_->bytes_uploaded, 2 * needed_bytes);  // With the warm-up.
  // Tensors share their bytes only behind the drives.
  EXPECT_GE(link_->allocated_bytes, multiplied_trunk_bytes(benchmark_.stand_in().model.catalogue));
}

TEST_P(FullDepth, TheBatchCaseDecodesAsManySequencesAsThePlanGives) {
  FullDepthCase settings = shortened("batch");
  settings.decode_tokens = 1;
  const MemoryPlan roomy = benchmark_.run(shortened("small-gpu")).plan;
  const uint64_t more_bytes = roomy.terms.wide_bytes;
  if (on_gpu()) {
    settings.gpu_memory_bytes = *roomy.minimum.gpu_bytes + more_bytes + 8 * roomy.context_bytes(2 * kPagePositions, 0);
  } else {
    settings.memory_bytes = roomy.minimum.host_bytes + 2 * more_bytes;
  }
  const FullDepthResult result = benchmark_.run(settings);
  EXPECT_GT(result.clients, 4U);
  EXPECT_EQ(result.phase.stats.rows, result.clients);
  EXPECT_EQ(result.plan.host_states > 0, on_gpu());
  EXPECT_EQ(result.phase.stats.reads.trunk_bytes_read, result.plan.trunk.disk_bytes);
  EXPECT_TRUE(result.logits_agree);
}

TEST_P(FullDepth, TheResidentCaseMovesNoWeight) {
  const FullDepthResult result = benchmark_.run(shortened("resident"));
  EXPECT_EQ(result.routed_experts, 8);
  EXPECT_EQ(result.phase.stats.reads.experts_needed, 3 * 92 * 4);
  EXPECT_EQ(result.work.read_bytes + result.work.uploaded_bytes, 0);
  EXPECT_TRUE(result.logits_agree);
}

// Were a cache keyed by the pool's 100 experts, it would hit every time.
TEST_P(FullDepth, CachesAreKeyedByTheLogicalExpertAndStartEmpty) {
  const FullDepthResult first = benchmark_.run(shortened("argodrive"));
  EXPECT_THAT(first.phase.stats.reads.hit_rate(), AllOf(testing::Gt(0.2), testing::Lt(0.9)));
  EXPECT_EQ(benchmark_.run(shortened("argodrive")).phase.stats.reads.cache_hits, first.phase.stats.reads.cache_hits);
}

TEST_P(FullDepth, CasesShareWhatTheyCanAndAgreeInTheirLogits) {
  std::vector<bool> loaded;
  std::vector<uint64_t> checksums;
  for (const FullDepthCase& standard : full_depth_cases()) {
    if (!standard.is_usual) continue;
    FullDepthCase settings = shortened(standard.name);
    if (!settings.times_prompt()) settings.warm_up_tokens = 2;
    const FullDepthResult result = benchmark_.run(settings);
    EXPECT_TRUE(result.logits_agree) << settings.name;
    EXPECT_EQ(result.phase.stats.rows, settings.times_prompt() ? 10 : 3);
    loaded.push_back(result.load_seconds > 0);
    checksums.push_back(result.logits_checksum);
  }
  EXPECT_THAT(loaded, ElementsAre(true, false, false, false, true, false, false));
  EXPECT_EQ(checksums[1], checksums[4]);
  EXPECT_NE(checksums[1], checksums[0]);
}

TEST_P(FullDepth, ATrunkThatDoesNotFitCountsInTheFloor) {
  FullDepthCase settings = shortened("small-gpu");
  const FullDepthResult roomy = benchmark_.run(settings);
  const MemoryBudgets least = roomy.plan.minimum;
  if (on_gpu()) {
    settings.gpu_memory_bytes = least.gpu_bytes.value_or(0) + roomy.plan.trunk_bytes / 4;
  } else {
    settings.memory_bytes = least.host_bytes + roomy.plan.trunk_bytes / 4;
  }
  const FullDepthResult tight = benchmark_.run(settings);
  const ReadCounters& reads = tight.phase.stats.reads;
  const uint64_t streamed_bytes = 3 * tight.plan.trunk.streamed_bytes();
  ASSERT_GT(streamed_bytes, 0);
  EXPECT_GE(on_gpu() ? tight.work.uploaded_bytes : tight.work.read_bytes,
            streamed_bytes + (on_gpu() ? reads.expert_bytes_uploaded : reads.expert_bytes_read));
  EXPECT_EQ(tight.logits_checksum, roomy.logits_checksum);
  if (on_gpu()) {
    EXPECT_LE(link_->peak_allocated_bytes, settings.gpu_memory_bytes);
  }
}

TEST_P(FullDepth, NoRunBeatsItsDrives) {
  FullDepthCase settings = shortened("prompt");
  settings.drive_bytes_per_second = {2e6, 1e6};
  const FullDepthResult result = benchmark_.run(settings);
  EXPECT_EQ(result.phase.floor.seconds(), result.phase.floor.read_seconds);
  EXPECT_LE(result.phase.share_of_floor(), 1);
}

TEST_P(FullDepth, AHostThatCannotKeepUpIsReported) {
  FullDepthCase settings = shortened("uncached");
  settings.drive_bytes_per_second = {1e13};
  EXPECT_TRUE(benchmark_.run(settings).host_is_limit());
}

TEST_P(FullDepth, NothingIsPlannedToBeReadWhereEveryExpertIsCached) {
  const FullDepthResult result = benchmark_.run(shortened("resident"));
  ModelConfig few_experts = config();
  few_experts.moe.experts = result.routed_experts;
  Ceilings ceilings = benchmark_.ceilings();
  ceilings.read_bytes_per_second = 1;
  EXPECT_EQ(predict_speed(few_experts, benchmark_.stand_in().model.catalogue, result.plan, ceilings, 8)
                .decode.work.read_bytes,
            0);
}

TEST(FullDepthCases, A64GbMachineWithSharedMemoryKeepsThoseThatFit) {
  struct SharedGpu final : FakeGpu {
    FakeLink* link() override { return nullptr; }
    Gpu* gpu() override { return FakeGpu::link(); }
  };
  const auto names_on = [](std::unique_ptr<Backend> backend, uint64_t available_bytes) {
    const Processors processors{std::move(backend)};
    std::vector<FullDepthCase> cases = choose_cases({}, {}, released_config());
    const StandInOptions stand_in{.pool_bytes = default_pool_bytes(processors, available_bytes)};
    drop_cases_that_do_not_fit(cases, processors, stand_in, available_bytes, {});
    std::string names = format_bytes(stand_in.pool_bytes);
    for (const FullDepthCase& settings : cases) names += " " + settings.name;
    return names;
  };
  EXPECT_EQ(names_on(std::make_unique<SharedGpu>(), 56'000'000'000), "3.50 GB uncached prompt long-prompt");
  EXPECT_EQ(names_on(std::make_unique<FakeGpu>(1, Cancellation::never(), 140 * kGiB), 125 * kGiB),
            "32.0 GB resident uncached prompt long-prompt argodrive small-gpu gaming-pc");
}

INSTANTIATE_TEST_SUITE_P(, FullDepth, testing::Bool(), [](const auto& kind) { return kind.param ? "FakeGpu" : "Cpu"; });

}  // namespace
}  // namespace millrace
