// A position's logits are the same bits however they came about.
#include <algorithm>
#include <set>

#include "measure/synth/synth.h"
#include "support/files.h"
#include "support/loaded_model.h"

namespace millrace {
namespace {

constexpr size_t kDraftRows = 6;

// Computes one prompt in a single pass on one thread, then in other ways.
class Comparison {
 public:
  // Drafts and snapshots begin at `split`, and the prompt goes on for ten more tokens.
  Comparison(std::filesystem::path root, const BackendKind& kind, size_t split)
      : root_(std::move(root)),
        kind_(kind),
        split_(split),
        model_(root_, kind),
        tokens_(random_tokens(random_, model_.config(), split + 10)),
        logits_(model_.logits_of(tokens_)) {
    EXPECT_EQ(std::set(logits_.begin(), logits_.end()).size(), tokens_.size()) << "each position has its own logits";
  }

  void vary_threads(size_t threads) {
    LoadedModel threaded(root_, kind_, threads);
    Sequence sequence = threaded.new_sequence();
    Table logits = threaded.feed(sequence, slice(tokens_, 0, tokens_.size() - 1));
    append(logits, threaded.feed(sequence, {tokens_.back()}));
    EXPECT_TRUE(same_bits(logits, logits_)) << threads << " threads";
  }

  void vary_pass_rows() {
    for (const size_t rows : {1, 3}) {
      SCOPED_TRACE(fmt::format("passes of {} rows", rows));
      Sequence sequence = model_.new_sequence();
      for (size_t done = 0; done < tokens_.size(); done += rows) go_on(sequence, std::min(rows, tokens_.size() - done));
    }
  }

  // Three sequences, of which the second has other tokens, advance at their own pace and in changing order.
  void share_passes() {
    SCOPED_TRACE("shared passes");
    const Tokens other = random_tokens(random_, model_.config(), 9);
    const Table other_logits = model_.logits_of(other);
    struct Member {
      Sequence sequence;
      Tokens tokens;
      const Table* logits;
    };
    std::vector<Member> members;
    members.push_back({model_.new_sequence(), tokens_, &logits_});
    members.push_back({model_.new_sequence(), other, &other_logits});
    members.push_back({model_.new_sequence(), slice(tokens_, 0, tokens_.size() / 3), &logits_});
    while (!members.empty()) {
      std::vector<SequenceRows> shares;
      for (Member& member : members) {
        const auto rest = std::span(member.tokens).subspan(member.sequence.length());
        const size_t rows = std::min<size_t>(rest.size(), 1 + random_.below(member.tokens.size() / 2));
        shares.push_back({&member.sequence, rest.first(rows), random_.below(rows + 1), random_.below(rows + 1) / 2});
      }
      const std::vector<Table> logits = model_.pass(shares);
      for (size_t index = 0; index < members.size(); ++index) {
        const SequenceRows& share = shares[index];
        const size_t first = share.sequence->length() + share.provisional_rows - share.logit_rows;
        EXPECT_TRUE(same_bits(logits[index], slice(*members[index].logits, first, share.logit_rows)));
        share.sequence->keep_provisional(random_.below(share.provisional_rows + 1));
      }
      std::erase_if(members, [](const Member& member) { return member.sequence.length() == member.tokens.size(); });
      std::reverse(members.begin(), members.end());
    }
  }

  void draft_and_restore() {
    Sequence sequence = model_.new_sequence();
    go_on(sequence, split_);
    const Sequence::Snapshot early = sequence.snapshot();
    for (const size_t kept : {size_t{0}, size_t{1}, size_t{4}, kDraftRows}) {
      SCOPED_TRACE(fmt::format("{} provisional rows kept", kept));
      draft(sequence, kept % 2, kept);
      sequence.keep_provisional(kept);
      ASSERT_EQ(sequence.length(), split_ + kept % 2 + kept);
      go_on(sequence, 4);
      sequence.restore(early);
      ASSERT_EQ(sequence.length(), split_);
    }

    SCOPED_TRACE("drafts that are never settled, and two snapshots");
    draft(sequence, 1, 2);
    const Sequence::Snapshot late = sequence.snapshot();
    go_on(sequence, 2);
    model_.feed(sequence, random_tokens(random_, model_.config(), kDraftRows));
    sequence.restore(late);
    go_on(sequence, 6);
    sequence.restore(early);
    go_on(sequence, 2);
    sequence.restore({});
    ASSERT_EQ(sequence.length(), 0U);
    go_on(sequence, 5);
  }

  void run_all() {
    vary_threads(2);
    vary_threads(5);
    vary_pass_rows();
    share_passes();
    draft_and_restore();
  }

 private:
  void go_on(Sequence& sequence, size_t rows) {
    const size_t first = sequence.length();
    EXPECT_TRUE(same_bits(model_.feed(sequence, slice(tokens_, first, rows)), slice(logits_, first, rows)))
        << "from position " << first;
  }

  // A pass of `committed` rows and then drafts, of which only the first `right` are the prompt's tokens.
  void draft(Sequence& sequence, size_t committed, size_t right) {
    const size_t first = sequence.length();
    const size_t true_rows = committed + right;
    Tokens tokens = slice(tokens_, first, committed + kDraftRows);
    for (TokenId& token : std::span(tokens).subspan(true_rows)) token = (token + 1) % model_.config().vocab_size;
    const Table logits = model_.pass({{&sequence, tokens, tokens.size(), kDraftRows}}).front();
    EXPECT_TRUE(same_bits(slice(logits, 0, true_rows), slice(logits_, first, true_rows)));
    EXPECT_EQ(sequence.length(), first + committed);
  }

  std::filesystem::path root_;
  const BackendKind& kind_;
  size_t split_;
  Random random_{1};
  LoadedModel model_;
  Tokens tokens_;
  Table logits_;
};

// Drafts from here reach into the second page, and are kept up to either side of its start.
constexpr size_t kBeforePageEnd = kPagePositions - 3;

using Exactness = testing::TestWithParam<BackendKind>;
MILLRACE_TEST_ON_EVERY_PROCESSOR(Exactness);

TEST_P(Exactness, TinyGolden) { Comparison(golden_path("tiny"), GetParam(), 20).run_all(); }
TEST_P(Exactness, OddGolden) { Comparison(golden_path("odd"), GetParam(), 5).run_all(); }
// The drafts begin where all positions are attended to, and end where they are chosen.
TEST_P(Exactness, K31Golden) { Comparison(golden_path("k3.1"), GetParam(), 6).run_all(); }

TEST_P(Exactness, RandomConfigs) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    const TemporaryFolder folder;
    synthesize_checkpoint(folder.path(), {random_config(random), seed});
    Comparison(folder.path(), GetParam(), seed == 0 ? kBeforePageEnd : seed).run_all();
  }
}

TEST(ExactnessAtTheLimits, AGoldenAcrossPages) {
  Comparison(golden_path("tiny"), backend_kinds().front(), kBeforePageEnd).run_all();
}

TEST(ExactnessAtTheLimits, ChosenPositionsAcrossPages) {
  for (const size_t chosen : {size_t{1}, kPagePositions + 5}) {
    ModelConfig config = narrow_config(4, 4);
    config.indexer = {3, 7, chosen};
    const TemporaryFolder folder;
    synthesize_checkpoint(folder.path(), {config});
    Comparison(folder.path(), backend_kinds().front(), 2 * kPagePositions - 3).run_all();
  }
}

TEST(ExactnessAtTheLimits, OneKindOfAttentionAndNoExperts) {
  for (const AttentionKind kind : {AttentionKind::kKda, AttentionKind::kMla}) {
    ModelConfig config = narrow_config(2, 4);
    config.attention = {kind, kind};
    config.dense_layers = 2;
    const TemporaryFolder folder;
    synthesize_checkpoint(folder.path(), {config});
    Comparison(folder.path(), backend_kinds().front(), 2 * kPagePositions - 3).run_all();
  }
}

TEST(ExactnessAtTheLimits, All93LayersAnd896Experts) {
  const TemporaryFolder folder;
  synthesize_checkpoint(folder.path(), {narrow_config(93, 896)});
  Comparison comparison(folder.path(), backend_kinds().front(), 2);
  comparison.vary_threads(2);
  comparison.vary_pass_rows();
  comparison.share_passes();
  comparison.draft_and_restore();
}

}  // namespace
}  // namespace millrace
