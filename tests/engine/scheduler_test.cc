#include "engine/scheduler.h"

#include <algorithm>

#include "measure/synth/synth.h"
#include "support/checkpoints.h"
#include "support/files.h"
#include "transcript.h"

namespace millrace {
namespace {

TEST(Greedy, ContinuesAsTheGoldensDo) {
  for (const std::string name : {"tiny", "odd"}) {
    const Tokens greedy = golden_integers(name, "greedy");
    Engine engine({.model_root = golden_path(name)});
    const Transcript run = generate_cold(engine, {slice(greedy, 0, 8), greedy.size() - 8});
    EXPECT_EQ(run.result.ids, slice(greedy, 8, greedy.size() - 8));
  }
}

TEST(Greedy, OptionsChangeThePassesAndNotTheBits) {
  const GenerationRequest request{
      .prompt = slice(golden_integers("odd", "ids"), 0, 10), .max_new_tokens = 3, .logits_for_prompt = true};
  const auto run_with = [&](size_t threads, size_t pass_rows) {
    Engine engine({golden_path("odd"), "cpu", threads, pass_rows});
    return generate_cold(engine, request);
  };
  const Transcript whole = run_with(1, 0);
  EXPECT_THAT(whole.pass_rows, ElementsAre(10, 1, 1));
  ASSERT_EQ(whole.logits.size(), 12U);
  EXPECT_TRUE(all_within(1e-3, slice(whole.logits, 0, 10), slice(golden_table("odd", "logits"), 0, 10)));

  const Transcript even = run_with(3, 9);
  EXPECT_THAT(even.pass_rows, ElementsAre(5, 5, 1, 1));
  EXPECT_TRUE(same_bits(even.logits, whole.logits));
  const Transcript single = run_with(2, 1);
  EXPECT_EQ(single.pass_rows, std::vector<size_t>(12, 1));
  EXPECT_TRUE(same_bits(single.logits, whole.logits));
}

TEST(Scheduler, RepliesJoinBetweenPassesAndGetWhatTheyWouldAlone) {
  Engine engine({.model_root = golden_path("tiny"), .sequences = 2});
  const Tokens ids = golden_integers("tiny", "ids");
  const std::array<GenerationRequest, 3> requests = {
      {{slice(ids, 0, 6), 4}, {slice(ids, 2, 3), 2}, {slice(ids, 1, 5), 1}}};
  std::vector<size_t> pass_rows;
  Scheduler scheduler(engine, {.after_pass = [&](const PhaseStats& stats) { pass_rows.push_back(stats.rows); }});
  GenerationObserver nobody;
  std::vector<std::shared_ptr<LocalReply>> replies;
  for (const GenerationRequest& request : requests) {
    scheduler.submit(replies.emplace_back(std::make_shared<LocalReply>(request, nobody)));
    if (replies.size() == 1) scheduler.step();
  }
  while (scheduler.step()) continue;

  // The third waits until the second has made way.
  EXPECT_THAT(pass_rows, ElementsAre(6, 1 + 3, 1 + 1, 1 + 5));
  for (size_t index = 0; index < requests.size(); ++index) {
    EXPECT_EQ(replies[index]->generation().ids, generate_cold(engine, requests[index]).result.ids);
  }
}

TEST(Scheduler, AReplyGoesOnFromAnyOfItsTokens) {
  Engine engine({.model_root = golden_path("tiny")});
  GenerationRequest request{.prompt = slice(golden_integers("tiny", "ids"), 0, 6),
                            .max_new_tokens = 5,
                            .sampling = {.temperature = 1, .seed = 4},
                            .adjustments = {.frequency_penalty = 1}};
  const Transcript whole = generate_cold(engine, request);
  for (size_t written = 1; written <= 5; ++written) {
    request.written = slice(whole.result.ids, 0, written);
    const Transcript rest = generate_cold(engine, request);
    EXPECT_EQ(rest.result.ids, whole.result.ids);
    EXPECT_EQ(rest.result.finish_reason, FinishReason::kLength);
    EXPECT_EQ(rest.streamed, slice(whole.result.ids, written, 5 - written));
    EXPECT_EQ(rest.pass_rows.size(), 5 - written);
    EXPECT_TRUE(same_bits(rest.logits, slice(whole.logits, written, 5 - written)));
  }
}

struct PatientReply final : Reply {
  PatientReply(GenerationRequest its_request, Urgency its_urgency)
      : asked(std::move(its_request)), level(its_urgency) {}

  std::shared_ptr<const GenerationRequest> request() override { return std::make_shared<GenerationRequest>(asked); }
  GenerationObserver& observer() override { return transcript; }
  Urgency urgency() const override { return level; }
  void on_set_aside(const Generation& so_far) override { asked.written = so_far.ids; }
  void on_failure(const ReplyFailure& failure) override { ADD_FAILURE() << failure.message; }
  void on_end(Generation generation) override { transcript.result = std::move(generation); }

  GenerationRequest asked;
  Urgency level;
  Transcript transcript;
};

TEST(Scheduler, RepliesThatCanWaitMakeWayAndLoseNothing) {
  const Tokens ids = golden_integers("tiny", "ids");
  const GenerationRequest patient{slice(ids, 0, 6), 4};
  const GenerationRequest awaited{slice(ids, 2, 3), 2};
  for (const size_t sequences : {1, 2}) {
    Engine engine({.model_root = golden_path("tiny"), .sequences = sequences});
    std::vector<size_t> pass_rows;
    Scheduler scheduler(engine, {.after_pass = [&](const PhaseStats& stats) { pass_rows.push_back(stats.rows); }});
    const auto first = std::make_shared<PatientReply>(patient, Urgency::kBatch);
    const auto second = std::make_shared<PatientReply>(awaited, Urgency::kAwaited);
    scheduler.submit(first);
    scheduler.step();
    scheduler.step();
    scheduler.submit(second);
    while (scheduler.step()) continue;

    // With one sequence and no saved prefixes, the first takes its prompt and its two tokens in again.
    EXPECT_THAT(pass_rows, ElementsAre(6, 1, 3, 1, sequences == 1 ? 6 + 2 : 1, 1));
    EXPECT_EQ(first->transcript.streamed, generate_cold(engine, patient).result.ids);
    EXPECT_EQ(first->transcript.result.ids, first->transcript.streamed);
    EXPECT_EQ(second->transcript.result.ids, generate_cold(engine, awaited).result.ids);
  }
}

TEST(Engine, RefusesADeviceThatItLacks) {
  EXPECT_THAT(error_of([] { Engine({golden_path("tiny"), "abacus"}); }), HasSubstr("unknown device 'abacus'; use"));
  for (const char* device : {"", "cpu,", "auto,cpu", "cpu,cuda:x"})
    EXPECT_THAT(error_of([&] { Engine({golden_path("tiny"), device}); }), HasSubstr("unknown device"));
}

TEST(Engine, ReportsLoadingAndCanBeStoppedInIt) {
  uint64_t done = 0;
  uint64_t total = 0;
  Cancellation cancellation;
  const EngineOptions options{golden_path("tiny")};
  const Engine loaded(options, cancellation, [&](uint64_t done_bytes, uint64_t total_bytes) {
    EXPECT_GE(done_bytes, done);
    done = done_bytes;
    total = total_bytes;
  });
  EXPECT_GT(total, 0U);
  EXPECT_EQ(done, total);
  EXPECT_THROW(Engine(options, cancellation, [&](uint64_t, uint64_t) { cancellation.request(); }), Cancelled);
}

TEST(Context, GenerationEndsWhenItIsFull) {
  ModelConfig config = narrow_config(2, 4);
  config.max_positions = 12;
  const TemporaryFolder folder;
  synthesize_checkpoint(folder.path(), {config});
  Engine engine({folder.path()});
  // The last position still predicts a token.
  for (const size_t length : {7, 12}) {
    const Generation result = generate_cold(engine, {Tokens(length, 3)}).result;
    EXPECT_EQ(result.ids.size(), 13 - length);
    EXPECT_EQ(result.finish_reason, FinishReason::kLength);
  }
  EXPECT_THAT(error_of([&] { generate_cold(engine, {Tokens(13, 3)}); }), HasSubstr("13 tokens do not fit"));
}

class Generating : public testing::Test {
 protected:
  static constexpr size_t kPassRows = 4;
  static constexpr size_t kReplyTokens = 6;

  static GenerationRequest member(Tokens prompt) {
    return {.prompt = std::move(prompt),
            .max_new_tokens = kReplyTokens,
            .sampling = {.temperature = 1.5, .seed = 3},
            .expect_follow_up = true};
  }

  // Returns the reply.
  Tokens expect_as_if_cold(const GenerationRequest& request, size_t reused_tokens) {
    const Transcript warm = generate(generator_, request);
    const Transcript cold = generate_cold(engine_, request);
    EXPECT_EQ(warm.result.stats.reused_tokens, reused_tokens);
    EXPECT_EQ(warm.result.ids.size(), kReplyTokens);
    EXPECT_EQ(warm.result.ids, cold.result.ids);
    EXPECT_TRUE(same_bits(warm.logits, cold.logits));
    return warm.result.ids;
  }

  // Stops in the middle of the pass that takes in `position`.
  Tokens interrupt_at(size_t position, const GenerationRequest& request) {
    Transcript plan;
    plan.after_layer = [&](const PassInfo& pass, const LayerReport& report) {
      if (pass.first_position + pass.rows > position && report.layer == 4) cancellation_.request();
    };
    return finish_interrupted(generate(generator_, request, plan));
  }

  Tokens finish_interrupted(const Transcript& run) {
    cancellation_.clear();
    EXPECT_EQ(run.result.finish_reason, FinishReason::kInterrupted);
    EXPECT_EQ(run.result.ids, run.streamed);
    return run.result.ids;
  }

  const Tokens prompt_ = slice(golden_integers("tiny", "ids"), 0, 8);
  const Tokens more_ = {40, 41, 42, 43, 44, 45, 46};
  Cancellation cancellation_;
  Engine engine_{{golden_path("tiny"), "cpu", 2, kPassRows}, cancellation_};
  Generator generator_{engine_};
};

TEST_F(Generating, CountsItsWork) {
  generate(generator_, member(more_));
  const uint64_t bytes_before = engine_.read_counters().expert_bytes_read;
  const Transcript run = generate(generator_, member(prompt_));
  EXPECT_EQ(run.result.finish_reason, FinishReason::kLength);
  EXPECT_EQ(run.streamed, run.result.ids);
  EXPECT_EQ(run.logits.size(), kReplyTokens);
  EXPECT_EQ(run.result.stats.decode.passes, kReplyTokens - 1);
  EXPECT_EQ(run.result.stats.prefill.passes, 2U);
  EXPECT_EQ((run.result.stats.prefill.reads + run.result.stats.decode.reads).expert_bytes_read,
            engine_.read_counters().expert_bytes_read - bytes_before);
}

TEST_F(Generating, EachTokenIsDrawnForItsOwnPosition) {
  const GenerationRequest request = member(prompt_);
  const Transcript run = generate(generator_, request);
  ASSERT_EQ(run.result.ids.size(), kReplyTokens);
  for (size_t index = 0; index < kReplyTokens; ++index) {
    EXPECT_EQ(run.result.ids[index], sample_token(run.logits[index], request.sampling, prompt_.size() + index));
  }
}

TEST_F(Generating, AFollowUpComputesOnlyWhatIsNew) {
  Tokens history = prompt_;
  size_t reusable = 0;
  for (const bool expect_follow_up : {true, false, true}) {
    GenerationRequest request = member(history);
    request.expect_follow_up = expect_follow_up;
    append(history, expect_as_if_cold(request, reusable));
    reusable = history.size() - 1;
    append(history, more_);
  }
}

TEST_F(Generating, AChangedReplyGoesBackToThePromptsEnd) {
  Tokens reply = expect_as_if_cold(member(prompt_), 0);
  reply[2] ^= 1;
  GenerationRequest request = member(joined(prompt_, reply));
  request.expect_follow_up = false;
  expect_as_if_cold(request, prompt_.size());
  expect_as_if_cold(member(joined(prompt_, more_)), prompt_.size());
}

TEST_F(Generating, APromptThatEndsInsideTheLastReplyIsContinued) {
  const Tokens reply = expect_as_if_cold(member(prompt_), 0);
  // Exactly the tokens that the sequence holds: it has no logits for the last.
  expect_as_if_cold(member(joined(prompt_, slice(reply, 0, kReplyTokens - 1))), prompt_.size());
}

TEST_F(Generating, AChangedOrShorterPromptStartsOver) {
  expect_as_if_cold(member(prompt_), 0);
  Tokens changed = joined(prompt_, more_);
  changed[prompt_.size() - 1] ^= 1;
  GenerationRequest request = member(changed);
  request.expect_follow_up = false;
  expect_as_if_cold(request, 0);
  // The first prompt's snapshot must be gone, though this prompt shares that many tokens with the last.
  expect_as_if_cold(member(joined(slice(changed, 0, 10), {1, 2})), 0);
  expect_as_if_cold(member({prompt_[0]}), 0);
}

TEST_F(Generating, LogitsForThePromptCoverEveryPositionEvenAfterAnEarlierTurn) {
  const Tokens reply = generate(generator_, member(prompt_)).result.ids;
  GenerationRequest request = member(joined(joined(prompt_, reply), more_));
  request.logits_for_prompt = true;
  expect_as_if_cold(request, 0);
}

TEST_F(Generating, GoesOnAfterAnInterruptedPrefill) {
  EXPECT_THAT(interrupt_at(kPassRows, member(prompt_)), testing::IsEmpty());
  const Tokens reply = expect_as_if_cold(member(prompt_), 0);
  const GenerationRequest follow_up = member(joined(joined(prompt_, reply), more_));
  EXPECT_THAT(interrupt_at(follow_up.prompt.size() - 1, follow_up), testing::IsEmpty());
  expect_as_if_cold(follow_up, prompt_.size());
}

TEST_F(Generating, GoesOnAfterAnInterruptedDecode) {
  const Tokens part = interrupt_at(prompt_.size() + 2, member(prompt_));
  EXPECT_EQ(part, slice(generate_cold(engine_, member(prompt_)).result.ids, 0, 3));
  expect_as_if_cold(member(joined(joined(prompt_, part), more_)), prompt_.size());
}

TEST_F(Generating, GoesOnAfterAnInterruptionBetweenPasses) {
  Transcript plan;
  size_t tokens = 0;
  plan.after_token = [&] {
    if (++tokens == 3) cancellation_.request();
  };
  const Tokens part = finish_interrupted(generate(generator_, member(prompt_), plan));
  ASSERT_EQ(part.size(), 3U);
  expect_as_if_cold(member(joined(joined(prompt_, part), more_)), prompt_.size());
}

TEST_F(Generating, GoesOnAfterMemoryRanOutInAPass) {
  Transcript plan;
  plan.after_layer = [&](const PassInfo& pass, const LayerReport&) {
    if (pass.first_position > prompt_.size()) throw std::bad_alloc();
  };
  EXPECT_THAT(error_of([&] { generate(generator_, member(prompt_), plan); }),
              HasSubstr("out of memory; close other programs, or lower --memory"));
  expect_as_if_cold(member(joined(prompt_, more_)), prompt_.size());
}

TEST_F(Generating, GoesOnAfterAnInterruptedRewind) {
  generate(generator_, member(prompt_));
  cancellation_.request();
  EXPECT_THAT(finish_interrupted(generate(generator_, member(joined(prompt_, more_)))), testing::IsEmpty());
  expect_as_if_cold(member(joined(prompt_, more_)), prompt_.size());
}

TEST_F(Generating, AStopTokenEndsItAndIsNotStreamed) {
  GenerationRequest request = member(prompt_);
  const Tokens reply = generate(generator_, request).result.ids;
  for (const size_t index : {size_t{0}, size_t{3}, kReplyTokens - 1}) {
    ASSERT_EQ(std::count(reply.begin(), reply.end(), reply[index]), 1);
    request.stop_tokens = {511, reply[index]};
    const Transcript run = generate(generator_, request);
    EXPECT_EQ(run.result.finish_reason, FinishReason::kStop);
    EXPECT_EQ(run.result.ids, slice(reply, 0, index + 1));
    EXPECT_EQ(run.streamed, slice(reply, 0, index));
  }
}

TEST_F(Generating, TheCheckpointsOwnStopTokenEndsIt) {
  const Tokens greedy = golden_integers("tiny", "greedy");
  const TemporaryFolder folder;
  std::filesystem::copy(golden_path("tiny"), folder.path());
  write_bytes(folder / "generation_config.json", fmt::format(R"({{"eos_token_id": {}}})", greedy[9]));
  Engine engine({folder.path()});
  const Generation result = generate_cold(engine, {prompt_, kReplyTokens}).result;
  EXPECT_EQ(result.finish_reason, FinishReason::kStop);
  EXPECT_EQ(result.ids, slice(greedy, 8, 2));
}

TEST_F(Generating, NoNewTokensStillTakesInThePrompt) {
  const Transcript run = generate(generator_, {prompt_, 0});
  EXPECT_THAT(run.result.ids, testing::IsEmpty());
  EXPECT_EQ(run.result.finish_reason, FinishReason::kLength);
  EXPECT_THAT(run.pass_rows, ElementsAre(kPassRows, kPassRows));
  expect_as_if_cold(member(joined(prompt_, more_)), prompt_.size());
}

TEST_F(Generating, ABadPromptIsRefusedAndLosesNoState) {
  const Tokens reply = generate(generator_, member(prompt_)).result.ids;
  EXPECT_EQ(error_of([&] { generate(generator_, member({})); }), "the prompt is empty; give at least one token");
  EXPECT_THAT(error_of([&] { generate(generator_, member({1, 2, 3, 4, 5, 512})); }), HasSubstr("512 is out of range"));
  expect_as_if_cold(member(joined(prompt_, reply)), prompt_.size() + kReplyTokens - 1);
}

}  // namespace
}  // namespace millrace
