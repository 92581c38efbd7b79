// A batch runs more replies than the plan has sequences, gives their memory back, and changes no bit.
#include <map>

#include "measure/synth/synth.h"
#include "support/backends.h"
#include "support/fake_gpu.h"
#include "support/files.h"
#include "transcript.h"

namespace millrace {
namespace {

// Keeps each position's logits, however often the reply starts anew.
struct BatchMember final : GenerationObserver {
  void on_prediction(size_t position, TokenId /*token*/, std::span<const float> row) override {
    const auto [known, is_new] = logits.try_emplace(position, row.begin(), row.end());
    EXPECT_TRUE(is_new || same_bits(Table{known->second}, Table{{row.begin(), row.end()}}));
  }

  GenerationRequest request;
  std::map<size_t, Table::value_type> logits;
  std::shared_ptr<LocalReply> reply;
};

class BatchOfReplies : public testing::Test {
 protected:
  static constexpr size_t kReplies = 12;
  static constexpr size_t kSharedTokens = 5;
  static constexpr uint64_t kRoomyBytes = 1024 * kMiB;

  BatchOfReplies() { synthesize_checkpoint(folder_.path(), {small_config()}); }

  static ModelConfig small_config() {
    ModelConfig config = narrow_config(4, 32);
    config.hidden_width = 256;
    config.kda.heads = 2;
    config.kda.head_width = 64;
    config.moe.inner_width = config.moe.latent_width = 64;
    return config;
  }

  void use_model(const ModelConfig& config) const {
    std::filesystem::remove_all(folder_.path());
    synthesize_checkpoint(folder_.path(), {config});
  }

  EngineOptions options_for(const BackendKind& kind) const {
    return {.model_root = folder_.path(),
            .threads = 1,
            .memory_bytes = kRoomyBytes,
            .gpu_memory_bytes = kind.has_link ? std::optional(kRoomyBytes / 2) : std::nullopt,
            .drafts = {DraftMode::kCopy},
            .sequences = 0,
            .make_backend = kind.make};
  }

  // The backend's memory is the least that works, and this percentage of the wide matrices.
  EngineOptions tight_options(const BackendKind& kind, uint64_t percent) const {
    EngineOptions options = options_for(kind);
    const MemoryPlan plan = Engine(options).plan();
    const uint64_t more_bytes = plan.terms.wide_bytes * percent / 100;
    if (kind.has_link) {
      options.gpu_memory_bytes = *plan.minimum.gpu_bytes + more_bytes;
    } else {
      options.memory_bytes = plan.minimum.host_bytes + more_bytes;
    }
    return options;
  }

  static BackendKind fake_gpu() {
    return {"Fake", false,
            [](size_t threads, const Cancellation& stop) { return std::make_unique<FakeGpu>(threads, stop); }};
  }
  static FakeLink& fake_link(Engine& engine) { return *dynamic_cast<FakeGpu&>(engine.backend()).link(); }

  // The prompts begin alike. Each text repeats itself with slips, so that some drafts are right and some wrong.
  BatchMember& submit(Scheduler& scheduler, Urgency urgency = Urgency::kBatch) {
    const size_t number = members_.size();
    const auto token_at = [number](size_t position) {
      if (position < kSharedTokens) return static_cast<TokenId>(position);
      return static_cast<TokenId>(position % 11 == 6 ? 100 + position : 10 + 3 * number + position % 3);
    };
    BatchMember& member = members_.emplace_back();
    member.request = {
        .max_new_tokens = 6 + number % 5, .draft_width = 3, .prefix_marks = {kSharedTokens, 10}, .script = token_at};
    for (size_t position = 0; position < 12 + number % 3; ++position)
      member.request.prompt.push_back(token_at(position));
    scheduler.submit(member.reply = std::make_shared<LocalReply>(member.request, member, nullptr, urgency));
    return member;
  }

  void submit_batch(Scheduler& scheduler) {
    for (size_t count = 0; count < kReplies; ++count) submit(scheduler);
  }

  // Returns the most that ran at once.
  static size_t finish(Scheduler& scheduler) {
    size_t most = 0;
    while (scheduler.step()) most = std::max(most, scheduler.running_count());
    return most;
  }

  void expect_each_as_if_alone() {
    Engine plain({.model_root = folder_.path(), .threads = 1, .drafts = {DraftMode::kOff}});
    for (const BatchMember& member : std::exchange(members_, {})) {
      const Transcript alone = generate_cold(plain, member.request);
      Table logits;
      for (const auto& [position, row] : member.logits) logits.push_back(row);
      EXPECT_EQ(member.reply->generation().ids, alone.result.ids);
      EXPECT_TRUE(same_bits(logits, alone.logits));
    }
  }

  TemporaryFolder folder_;
  std::list<BatchMember> members_;
};

class BatchOnEachProcessor : public BatchOfReplies, public testing::WithParamInterface<BackendKind> {};

TEST_P(BatchOnEachProcessor, OutnumbersThePlansSequencesWithDraftsAndPrefixes) {
  EngineOptions options = tight_options(GetParam(), GetParam().has_link ? 90 : 300);
  const TemporaryFolder saved;
  options.prefixes = PrefixOptions{saved.path(), kRoomyBytes};
  Engine engine(options);
  ASSERT_LT(engine.sequences(), kReplies / 2);
  ASSERT_EQ(engine.plan().division_for(kReplies * kPagePositions, kReplies, kReplies).host_states > 0,
            GetParam().has_link);
  PhaseStats all;
  Scheduler scheduler(engine, {.after_pass = [&](const PhaseStats& stats) { all = all + stats; }});
  submit_batch(scheduler);
  EXPECT_EQ(finish(scheduler), kReplies);
  EXPECT_GT(all.accepted, 0U);
  EXPECT_LT(all.accepted, all.drafted);
  EXPECT_EQ(members_.back().reply->generation().stats.reused_tokens, kSharedTokens);
  expect_each_as_if_alone();

  // The states that were saved from within a pass, wherever they lay.
  for (size_t count = 0; count < kReplies; ++count) submit(scheduler).request.prompt[11] = 99;
  finish(scheduler);
  const auto has_reused = [](const BatchMember& member) {
    return member.reply->generation().stats.reused_tokens == 10;
  };
  EXPECT_GT(std::ranges::count_if(members_, has_reused), 2);
  expect_each_as_if_alone();
}

MILLRACE_TEST_ON_EVERY_PROCESSOR(BatchOnEachProcessor);

TEST_F(BatchOfReplies, KeepsToAChosenNumberOfSequences) {
  EngineOptions options = options_for(backend_kinds().front());
  options.sequences = 3;
  Engine engine(options);
  EXPECT_EQ(engine.batch_sequences(), 3U);
  Scheduler scheduler(engine);
  submit_batch(scheduler);
  EXPECT_EQ(finish(scheduler), 3U);
}

TEST_F(BatchOfReplies, AwaitedRepliesKeepToThePlansSequences) {
  Engine engine(tight_options(fake_gpu(), 80));
  Scheduler scheduler(engine);
  for (size_t count = 0; count < 4; ++count) submit(scheduler, Urgency::kAwaited);
  EXPECT_EQ(finish(scheduler), engine.sequences());
}

TEST_F(BatchOfReplies, StaysWithinTheGpusBudgetWhereverItsStatesLie) {
  for (const uint64_t percent : {30, 140}) {
    for (const uint64_t host_states : {0, 4}) {
      SCOPED_TRACE(fmt::format("GPU {}%, room for {} states on the host", percent, host_states));
      EngineOptions options = tight_options(fake_gpu(), percent);
      const MemoryPlan roomy = Engine(options).plan();
      options.memory_bytes = roomy.minimum.host_bytes + host_states * roomy.bytes_per_state;
      Engine engine(options);
      Scheduler scheduler(engine);
      submit_batch(scheduler);
      EXPECT_GT(finish(scheduler), host_states > 0 ? engine.sequences() : 0);
      const uint64_t scratch_bytes =
          *engine.plan().overhead.gpu_bytes - Model::workspace_bytes_beside_rows(engine.config());
      EXPECT_LE(fake_link(engine).peak_allocated_bytes, *options.gpu_memory_bytes - scratch_bytes);
      expect_each_as_if_alone();
    }
  }
}

TEST_F(BatchOfReplies, GivesTheTrunkBackToAnAwaitedReplyAndAtItsEnd) {
  for (const BackendKind& kind : {backend_kinds().front(), fake_gpu()}) {
    SCOPED_TRACE(kind.name);
    use_model(narrow_config(kind.has_link ? 12 : 40, 32));  // The ring that a CPU reads into is as large as 12 layers.
    EngineOptions options = tight_options(kind, 0);
    const MemoryPlan least = Engine(options).plan();
    if (kind.has_link) options.memory_bytes = least.minimum.host_bytes + 2 * least.bytes_per_state;
    *(kind.has_link ? options.gpu_memory_bytes : options.memory_bytes) +=
        least.terms.wide_bytes * 12 / 10 - least.terms.backend_ring_bytes;
    Engine engine(options);
    ASSERT_TRUE(engine.plan().trunk.tiles.empty());
    uint64_t trunk_bytes = 0;
    Scheduler scheduler(engine,
                        {.after_pass = [&](const PhaseStats& stats) { trunk_bytes = stats.reads.trunk_bytes_read; }});
    submit_batch(scheduler);
    scheduler.step();
    scheduler.step();
    const size_t width = scheduler.running_count();
    EXPECT_GT(trunk_bytes, 0U);

    submit(scheduler, Urgency::kAwaited).request.draft_width = 0;
    scheduler.step();
    scheduler.step();
    EXPECT_EQ(trunk_bytes, 0U);
    EXPECT_LT(scheduler.running_count(), width);
    EXPECT_GT(finish(scheduler), engine.sequences());

    submit(scheduler, Urgency::kAwaited).request.draft_width = 0;
    finish(scheduler);
    EXPECT_TRUE(engine.executor().has_layout({}));
    expect_each_as_if_alone();
  }
}

TEST_F(BatchOfReplies, KeepsItsSequencesBesideAnAwaitedReplyIfTheyTakeOnlyTheCache) {
  Engine engine(tight_options(backend_kinds().front(), 400));
  ASSERT_LT(engine.sequences(), kReplies);
  Scheduler scheduler(engine);
  submit_batch(scheduler);
  scheduler.step();
  submit(scheduler, Urgency::kAwaited);
  scheduler.step();
  EXPECT_EQ(scheduler.running_count(), kReplies + 1);
  finish(scheduler);
  expect_each_as_if_alone();
}

TEST_F(BatchOfReplies, MakesWayAsItsContextsGrowAndGoesOnFromSavedStates) {
  ModelConfig config = narrow_config(4, 4);
  config.mla.latent_width = 256;
  use_model(config);
  EngineOptions options = tight_options(fake_gpu(), 0);
  const MemoryPlan least = Engine(options).plan();
  *options.gpu_memory_bytes += least.terms.state_relay_bytes + least.context_bytes(6 * kPagePositions, 70);
  options.prefixes = PrefixOptions{};
  Engine engine(options);
  Scheduler scheduler(engine);
  for (size_t count = 0; count < 3; ++count) submit(scheduler).request.max_new_tokens = 2 * kPagePositions + 20;
  EXPECT_EQ(finish(scheduler), 3U);
  EXPECT_EQ(members_.back().reply->generation().stats.reused_tokens, members_.back().request.prompt.size());
  expect_each_as_if_alone();
}

TEST_F(BatchOfReplies, AFailureOfTheGpuWhileStatesCrossTheLinkLosesNothing) {
  const EngineOptions options = tight_options(fake_gpu(), 80);
  for (const std::string_view failing_call : {"pin", "start_upload", "run_kda", "start_download"}) {
    SCOPED_TRACE(failing_call);
    Engine engine(options);
    size_t failures = 0;
    Scheduler scheduler(engine, {.log = [&](const std::string&) { ++failures; }});
    submit_batch(scheduler);
    if (failing_call != "pin") scheduler.step();
    fake_link(engine).on_call = [&, calls = size_t{0}](std::string_view call) mutable {
      if (call == failing_call && ++calls == 7) fail("the GPU failed");
    };
    finish(scheduler);
    EXPECT_EQ(failures, 1U);
    expect_each_as_if_alone();
  }
}

TEST_F(BatchOfReplies, AStateMovesBetweenPassesAndChangesNoBit) {
  struct Last final : PassObserver {
    void on_logits(size_t, size_t, std::span<const float> row) override { logits.emplace_back(row.begin(), row.end()); }
    Table logits;
  };
  Engine engine(options_for(fake_gpu()));
  const auto logits_in = [&](std::array<StatePlace, 4> places) {
    Sequence sequence = engine.model().new_sequence(StatePlace::kNowhere);
    Last seen;
    for (const StatePlace place : places) {
      sequence.move_state(place);
      const Tokens tokens = {3, 4, 5};
      engine.model().forward(std::array{SequenceRows{&sequence, tokens, 3, 2}}, seen);
      sequence.keep_provisional(1);
    }
    return seen.logits;
  };
  using enum StatePlace;
  const Table expected = logits_in({kBackend, kBackend, kBackend, kBackend});
  EXPECT_EQ(fake_link(engine).bytes_downloaded, 0U);
  EXPECT_TRUE(same_bits(logits_in({kHost, kBackend, kHost, kHost}), expected));
  EXPECT_EQ(fake_link(engine).bytes_downloaded, 6 * kda_state_bytes(engine.config()));
}

}  // namespace
}  // namespace millrace
