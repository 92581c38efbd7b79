// Saved states and shared passes, on every backend.
#include <list>

#include "support/backends.h"
#include "support/files.h"
#include "transcript.h"

namespace millrace {
namespace {

class Prefixes : public testing::TestWithParam<BackendKind> {
 protected:
  static Engine open(std::optional<PrefixOptions> prefixes, const BackendKind& kind = GetParam()) {
    return Engine({.model_root = demo_path(),
                   .threads = 2,
                   .memory_bytes = 2 * kGiB,
                   .gpu_memory_bytes = kind.has_link ? std::optional(kGiB) : std::nullopt,
                   .drafts = {DraftMode::kDspark},
                   .sequences = 3,
                   .prefixes = std::move(prefixes),
                   .make_backend = kind.make});
  }

  Tokens text_ = golden_integers("demo", "ids");
  TemporaryFolder folder_;
};

TEST_P(Prefixes, AStateFromWithinAPassOrItsEndGivesTheColdBitsAndDrafts) {
  const std::vector<size_t> marks = {7, kPagePositions, kPagePositions + 5};
  const Tokens prompt = slice(text_, 0, kPagePositions + 9);
  {
    // Another processor saves them.
    Engine engine =
        open(PrefixOptions{folder_.path(), kGiB}, backend_kinds()[GetParam().name == backend_kinds()[0].name ? 1 : 0]);
    EXPECT_THAT(generate_cold(engine, {.prompt = prompt, .max_new_tokens = 1, .prefix_marks = marks}).pass_rows,
                ElementsAre(prompt.size()));
  }
  Engine restarted = open(PrefixOptions{folder_.path(), kGiB});
  Engine cold = open(std::nullopt);
  for (const size_t shared : {marks[0], marks[1], marks[2], prompt.size()}) {
    GenerationRequest request{.prompt = slice(prompt, 0, shared), .max_new_tokens = 6, .draft_width = 4};
    if (shared < prompt.size()) request.prompt.push_back(prompt[shared] + 1);
    const Transcript expected = generate_cold(cold, request);
    const Transcript actual = generate_cold(restarted, request);
    EXPECT_EQ(actual.result.stats.reused_tokens, shared);
    EXPECT_EQ(actual.result.stats.prefill.rows, request.prompt.size() - shared);
    EXPECT_EQ(actual.result.stats.decode.accepted, expected.result.stats.decode.accepted);
    EXPECT_TRUE(same_bits(actual.logits, expected.logits));
  }
}

TEST_P(Prefixes, SharedPassesAndAFailedOneChangeNoBit) {
  struct Member {
    Member(Engine& engine, GenerationRequest its_request)
        : request(std::move(its_request)),
          context{engine.model().new_sequence()},
          steps(engine, context, request, seen) {}
    GenerationRequest request;
    Transcript seen;
    Context context;
    Continuation steps;
  };
  Engine engine = open(PrefixOptions{});
  std::list<Member> members;
  for (const size_t length : {3, 20, 50}) {
    members.emplace_back(
        engine,
        GenerationRequest{
            .prompt = slice(text_, length, length), .max_new_tokens = 8, .sampling = {1}, .adjustments = {1, 1}});
    members.back().steps.start({});
  }
  for (size_t pass = 0;; ++pass) {
    std::vector<PassMember> in_pass;
    for (Member& member : members) {
      if (!member.steps.is_finished()) in_pass.push_back({&member.steps, 16});
    }
    if (in_pass.empty()) break;
    const std::string error =
        error_of([&] { run_shared_pass(engine, in_pass, {}, [&] { pass == 3 ? fail("a fault") : void(); }); });
    ASSERT_EQ(error, pass == 3 ? "a fault" : "no error");
    for (const PassMember& turn : in_pass) pass == 3 ? turn.continuation->recover() : turn.continuation->deliver();
  }
  Engine cold = open(std::nullopt);
  for (Member& member : members) {
    const Transcript alone = generate_cold(cold, member.request);
    EXPECT_EQ(member.steps.end().ids, alone.result.ids);
    EXPECT_TRUE(same_bits(member.seen.logits, alone.logits));
  }
}

TEST_P(Prefixes, TheLogitsOfAFailedPassAreNotSavedUnderAnEarlierMark) {
  struct FailsAtThePromptsEnd final : GenerationObserver {
    void on_prediction(size_t, TokenId, std::span<const float>) override { fail("a fault"); }
  } observer;
  constexpr size_t kMark = 7;
  Engine engine = open(PrefixOptions{});
  const GenerationRequest request{.prompt = slice(text_, 0, 20), .max_new_tokens = 1, .prefix_marks = {kMark}};
  Context context{engine.model().new_sequence()};
  Continuation steps(engine, context, request, observer);
  steps.start({});
  ASSERT_EQ(error_of([&] { run_shared_pass(engine, std::array{PassMember{&steps, 20}}); }), "a fault");
  steps.recover();
  run_shared_pass(engine, std::array{PassMember{&steps, kMark}});

  const GenerationRequest up_to_the_mark{.prompt = slice(text_, 0, kMark), .max_new_tokens = 1};
  Engine cold = open(std::nullopt);
  EXPECT_TRUE(same_bits(generate_cold(engine, up_to_the_mark).logits, generate_cold(cold, up_to_the_mark).logits));
}

MILLRACE_TEST_ON_EVERY_PROCESSOR(Prefixes);

}  // namespace
}  // namespace millrace
