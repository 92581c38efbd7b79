// Drafts change the passes, and never a bit of the result.
#include <algorithm>
#include <limits>

#include "engine/memory_plan.h"
#include "engine/text/tokenizer.h"
#include "measure/synth/synth.h"
#include "support/backends.h"
#include "support/files.h"
#include "transcript.h"

namespace millrace {
namespace {

class ScriptedDrafter final : public Drafter {
 public:
  explicit ScriptedDrafter(std::function<Proposal(const DraftQuery&)> script) : script_(std::move(script)) {}
  std::string name() const override { return "scripted"; }
  size_t reach(const DraftQuery& query) const override { return query.most_tokens; }
  Proposal propose(const DraftQuery& query) override { return script_(query); }

 private:
  std::function<Proposal(const DraftQuery&)> script_;
};

void expect_same(const Transcript& actual, const Transcript& expected) {
  EXPECT_EQ(actual.result.ids, expected.result.ids);
  EXPECT_EQ(actual.streamed, expected.streamed);
  EXPECT_EQ(actual.result.finish_reason, expected.result.finish_reason);
  EXPECT_TRUE(same_bits(actual.logits, expected.logits));
  EXPECT_EQ(actual.result.stats.decode.tokens(), expected.result.stats.decode.rows);
}

class Drafts : public testing::TestWithParam<BackendKind> {
 protected:
  EngineOptions options_for(const std::filesystem::path& root, DraftMode mode) {
    return {.model_root = root,
            .threads = 1,
            .memory_bytes = 2 * kGiB,
            .gpu_memory_bytes = GetParam().has_link ? std::optional(kGiB) : std::nullopt,
            .drafts = {mode},
            .notice = [this](const std::string& line) { notices_.push_back(line); },
            .make_backend = GetParam().make};
  }

  static void use(Engine& engine, std::function<Proposal(const DraftQuery&)> script) {
    engine.speculator().take_drafters();
    engine.speculator().add(std::make_unique<ScriptedDrafter>(std::move(script)));
  }

  // It knows the text, and ignores the limit that it is given.
  static void use_oracle(Engine& engine, const Tokens& text) {
    use(engine, [text](const DraftQuery& query) {
      Proposal proposal;
      for (size_t at = query.history.size(); at < text.size(); ++at) proposal.push_back({text[at], 1});
      return proposal;
    });
  }

  std::vector<std::string> notices_;
};

TEST_P(Drafts, EveryDrafterGivesThePlainBits) {
  const TemporaryFolder root;
  for (const auto& entry : std::filesystem::directory_iterator(demo_path()))
    std::filesystem::create_symlink(entry.path(), root / entry.path().filename().string());
  std::filesystem::create_symlink(golden_path("qwen"), root / "k3-draft-qwen3-0.6b");
  GenerationRequest request{
      .prompt = Tokenizer::load(demo_path()).encode("The capital of France is Paris. The capital of", false),
      .max_new_tokens = 20,
      .is_raw_text = true};
  for (const double temperature : {0.0, 1.0}) {
    request.sampling = {.temperature = temperature, .top_p = 0.95, .seed = 3};
    Engine plain(options_for(root.path(), DraftMode::kOff));
    const Transcript expected = generate_cold(plain, request);
    for (const DraftMode mode : {DraftMode::kCopy, DraftMode::kDspark, DraftMode::kQwen, DraftMode::kAuto}) {
      SCOPED_TRACE(fmt::format("mode {} at temperature {}", static_cast<int>(mode), temperature));
      Engine engine(options_for(root.path(), mode));
      request.draft_width = mode == DraftMode::kAuto ? std::nullopt : std::optional(5);
      const Transcript drafted = generate_cold(engine, request);
      expect_same(drafted, expected);
      const PhaseStats& decode = drafted.result.stats.decode;
      EXPECT_TRUE(mode == DraftMode::kAuto || (decode.accepted > 0 && decode.accepted < decode.drafted));
    }
  }
  EXPECT_THAT(notices_, ElementsAre());
}

TEST_P(Drafts, EveryReplyOfASharedPassMayCarryThem) {
  EngineOptions options = options_for(demo_path(), DraftMode::kDspark);
  options.sequences = 3;
  Engine engine(options);
  const Tokens text = golden_integers("demo", "ids");
  std::array<GenerationRequest, 3> requests;
  std::array<Transcript, 3> seen;
  std::vector<std::shared_ptr<LocalReply>> replies;
  size_t most_drafted = 0;
  Scheduler scheduler(
      engine, {.after_pass = [&](const PhaseStats& pass) { most_drafted = std::max(most_drafted, pass.drafted); }});
  for (size_t index = 0; index < requests.size(); ++index) {
    requests[index] = {.prompt = slice(text, 20 * index, 9 + index), .max_new_tokens = 14, .draft_width = 3};
    scheduler.submit(replies.emplace_back(std::make_shared<LocalReply>(requests[index], seen[index])));
    scheduler.step();  // So that a prompt shares a pass with drafts too.
  }
  while (scheduler.step()) continue;

  EXPECT_GT(most_drafted, 6U);
  for (size_t index = 0; index < requests.size(); ++index) {
    seen[index].result = replies[index]->generation();
    EXPECT_EQ(seen[index].result.stats.decode.accepted,
              generate_cold(engine, requests[index]).result.stats.decode.accepted);
    requests[index].draft_width = 0;
    expect_same(seen[index], generate_cold(engine, requests[index]));
  }
}

TEST_P(Drafts, GarbageAndFailureLeaveK3Alone) {
  Engine engine(options_for(golden_path("odd"), DraftMode::kCopy));
  GenerationRequest request{.prompt = {5, 6, 7}, .max_new_tokens = 12, .sampling = {1}, .draft_width = 0};
  const Transcript expected = generate_cold(engine, request);
  Random random(1);
  size_t proposals = 0;
  use(engine, [&](const DraftQuery& /*query*/) {
    if (++proposals == 8) fail("it broke; mend it");
    Proposal proposal(random.below(100));
    const std::array confidences = {1.0, 1.0, 0.5, -3.0, 1e9, std::numeric_limits<double>::quiet_NaN()};
    for (Draft& draft : proposal)
      draft = {static_cast<TokenId>(random.below(engine.config().vocab_size + 20)), confidences[random.below(6)]};
    return proposal;
  });
  request.draft_width = kMaxDraftTokens;
  const Transcript drafted = generate_cold(engine, request);
  expect_same(drafted, expected);
  EXPECT_GT(drafted.result.stats.decode.drafted, 10U);
  EXPECT_EQ(proposals, 8U);
  EXPECT_THAT(notices_, ElementsAre(AllOf(HasSubstr("scripted failed"), HasSubstr("it broke"))));
}

TEST_P(Drafts, AnEndInsideAnAcceptedRunLeavesThePlainState) {
  Engine engine(options_for(golden_path("tiny"), DraftMode::kCopy));
  const GenerationRequest whole{.prompt = {5, 6, 7}, .max_new_tokens = 14, .sampling = {1}, .draft_width = 0};
  const Transcript plain = generate_cold(engine, whole);
  const Tokens text = joined(whole.prompt, plain.result.ids);
  use_oracle(engine, text);

  constexpr size_t kEnd = 6;
  GenerationRequest by_limit = whole;
  by_limit.max_new_tokens = kEnd;
  GenerationRequest by_token = whole;
  by_token.stop_tokens = {plain.result.ids[kEnd - 1]};
  for (auto [request, wanted] : {std::pair(by_limit, text.size()), {by_token, text.size()}, {whole, kEnd}}) {
    Transcript observer;
    observer.wanted_tokens = wanted;
    const Transcript expected = generate_cold(engine, request, observer);
    request.draft_width = kMaxDraftTokens;
    Generator generator(engine);
    const Transcript drafted = generate(generator, request, observer);
    EXPECT_EQ(drafted.result.ids, slice(plain.result.ids, 0, kEnd));
    EXPECT_EQ(drafted.result.finish_reason, expected.result.finish_reason);
    EXPECT_EQ(drafted.result.stats.decode.passes, 1U);
    EXPECT_EQ(drafted.result.stats.decode.accepted, kEnd - 2);

    const Transcript next = generate(generator, {slice(text, 0, whole.prompt.size() + kEnd), 1});
    EXPECT_EQ(next.result.stats.reused_tokens, whole.prompt.size() + kEnd - 1);
    EXPECT_TRUE(same_bits(next.logits, {plain.logits[kEnd]}));
  }
}

MILLRACE_TEST_ON_EVERY_PROCESSOR(Drafts);

// The released sizes, with a drafter that needs no files.
std::pair<DraftPlan, std::string> plan_release(MemoryPlan& plan, const MemoryBudgets& budgets, DraftMode mode) {
  const StoredModel model{released_config(), implied_catalogue(released_config(), MatrixForm::kPacked)};
  plan = plan_memory(model.config, model.catalogue, budgets);
  std::string notices;
  DraftPlan drafts = add_drafts_to(plan, model, "/nonexistent", {.mode = mode, .synthetic_dspark = [](auto&&...) {}},
                                   [&](const std::string& line) { notices += line; });
  return {std::move(drafts), notices};
}

TEST(DraftPlan, TakesADrafterWhereItPaysAndCountsItsMemory) {
  MemoryPlan without;
  MemoryPlan with;
  const MemoryBudgets budgets{128 * kGiB, 24'000'000'000};
  plan_release(without, budgets, DraftMode::kOff);
  const auto [drafts, notices] = plan_release(with, budgets, DraftMode::kAuto);
  EXPECT_TRUE(drafts.dspark && drafts.copies && drafts.most_tokens == kMaxDraftTokens) << notices;
  EXPECT_NEAR(static_cast<double>(with.trunk.streamed_bytes() - without.trunk.streamed_bytes()), 5.7e9, 0.2e9);
  EXPECT_EQ(with.bytes_per_position - without.bytes_per_position, 2880 * sizeof(float));
}

TEST(DraftPlan, LeavesOutADrafterThatDoesNotFitOrWouldPushOutTheTrunk) {
  MemoryPlan plan;
  const auto [small, too_large] = plan_release(plan, {8'000'000'000}, DraftMode::kDspark);
  EXPECT_FALSE(small.dspark);
  EXPECT_THAT(too_large, HasSubstr("do not fit"));

  const MemoryBudgets just_whole{plan.trunk_bytes + 3500 * kMiB};
  const auto [whole, worth_more] = plan_release(plan, just_whole, DraftMode::kAuto);
  EXPECT_TRUE(!whole.dspark && whole.copies && plan.trunk.tiles.empty());
  EXPECT_THAT(worth_more, HasSubstr("worth more as trunk or cache"));
  EXPECT_TRUE(plan_release(plan, just_whole, DraftMode::kDspark).first.dspark);
}

}  // namespace
}  // namespace millrace
