// DSpark against PyTorch, and Qwen3 against Transformers.
#include <sstream>

#include "engine/drafts/dspark.h"
#include "engine/drafts/qwen_drafter.h"
#include "engine/text/json.h"
#include "storage/checkpoint/safetensors.h"
#include "support/files.h"
#include "support/loaded_model.h"

namespace millrace {
namespace {

constexpr double kTolerance = 1e-3;

TokenId likeliest(std::span<const float> logits) {
  return static_cast<TokenId>(std::max_element(logits.begin(), logits.end()) - logits.begin());
}

class DraftModels : public testing::TestWithParam<BackendKind> {};

TEST_P(DraftModels, TheDemoMatchesItsTrainingScript) {
  const Table logits = LoadedModel(demo_path(), GetParam()).logits_of(golden_integers("demo", "ids"));
  Table chosen;
  for (const uint32_t position : golden_integers("demo", "positions")) chosen.push_back(logits[position]);
  EXPECT_TRUE(all_within(kTolerance, chosen, golden_table("demo", "logits")));
}

TEST_P(DraftModels, DsparkMatchesPyTorch) {
  LoadedModel k3(demo_path(), GetParam(), 2);
  const std::filesystem::path folder = demo_path() / "k3-draft-dspark";
  Dspark dspark(read_dspark_config(folder, k3.config()), k3.model(), k3.backend(), open_draft_tensors(folder), {});
  const Tokens ids = golden_integers("demo", "ids");
  Sequence sequence = k3.new_sequence();
  Table logits;
  Table confidences;
  for (const uint32_t anchor : golden_integers("demo", "anchors")) {
    const std::vector<SequenceRows> shares = {{&sequence, std::span(ids).first(anchor).subspan(sequence.length())}};
    k3.pass(shares, [&](const LayerReport& report) { dspark.follow(shares, report); });
    const auto draw = [&](std::span<const float> row, size_t position) {
      EXPECT_EQ(position, anchor + 1 + logits.size() % kDsparkRows);
      logits.emplace_back(row.begin(), row.end());
      return likeliest(row);
    };
    confidences.emplace_back();
    for (const Draft draft :
         dspark.propose({std::span(ids).first(anchor + 1), &sequence, kMaxDraftTokens, false, draw}))
      confidences.back().push_back(static_cast<float>(draft.confidence));
  }
  EXPECT_TRUE(all_within(kTolerance, logits, golden_table("demo", "draft_logits")));
  EXPECT_TRUE(all_within(kTolerance, confidences, golden_table("demo", "confidences")));
}

TEST_P(DraftModels, QwenMatchesTransformers) {
  const std::unique_ptr<Backend> backend = GetParam().make(2, Cancellation::never());
  QwenModel qwen(read_qwen_config(golden_path("qwen")), *backend, open_draft_tensors(golden_path("qwen")), {});
  const Tokens ids = golden_integers("qwen", "ids");
  Table logits;
  for (const uint32_t position : golden_integers("qwen", "positions"))
    logits.push_back(qwen.next_logits(slice(ids, 0, position + 1)));
  EXPECT_TRUE(all_within(kTolerance, logits, golden_table("qwen", "logits")));

  Tokens detour = slice(ids, 0, 200);
  detour[100] ^= 1;
  EXPECT_FALSE(same_bits({qwen.next_logits(detour)}, {qwen.next_logits(slice(ids, 0, 200))}));
  EXPECT_TRUE(same_bits({qwen.next_logits(ids)}, {logits.back()}));
}

MILLRACE_TEST_ON_EVERY_BACKEND(DraftModels);

TEST(DsparkConfig, HasTheReleasedDraftersFigures) {
  const DsparkConfig config = dspark_config_for(released_config());
  const std::vector<double> frequencies = config.yarn.frequencies(64);
  EXPECT_NEAR(frequencies[1] / 0.7131111, 1, 1e-6);
  EXPECT_NEAR(frequencies[16] / 0.004078283, 1, 1e-6);
  EXPECT_NEAR(frequencies[31] / 8.764413e-7, 1, 1e-6);
  EXPECT_NEAR(config.yarn.score_factor() / std::sqrt(192), 0.1308608, 1e-7);
  EXPECT_THAT(config.tapped_layers, ElementsAre(2, 23, 47, 71, 89));
  // The file without K3's embedding, the table that stays on disk and the vectors.
  EXPECT_EQ(config.weight_bytes(), 4'775'815'682 - 2 * (163840 * 256 + 12 * 7168 + 5 * (1536 + 512) + 7425));
}

TEST(QwenTokenizer, MatchesTransformers) {
  const QwenTokenizer tokenizer(golden_path("qwen"));
  std::istringstream lines(read_bytes(golden_path("qwen.tokens.jsonl")));
  size_t count = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    const Json entry = parse_json(line, "a line");
    Tokens expected;
    for (const Json& id : entry["ids"].items) expected.push_back(std::stoul(id.text));
    EXPECT_EQ(tokenizer.encode(entry["text"].text), expected) << line;
  }
  EXPECT_GT(count, 100U);
}

TEST(QwenDrafter, SpellsItsGuessInK3sTokensAndSkipsOnlyAnAwkwardStep) {
  const Tokenizer k3 = Tokenizer::load(demo_path());
  const std::unique_ptr<Backend> backend = backend_kinds().front().make(1, Cancellation::never());
  QwenDrafter drafter("qwen", golden_path("qwen"), read_qwen_config(golden_path("qwen")), k3, *backend, {});
  const auto guess_after = [&](const Tokens& history) {
    Tokens tokens;
    for (const Draft draft : drafter.propose({history, nullptr, 4, true})) tokens.push_back(draft.token);
    return k3.decode(tokens);
  };
  Tokens history = k3.encode("é", false);
  ASSERT_EQ(history.size(), 2U);
  EXPECT_EQ(guess_after({history[0]}), "");

  // Byte by byte, which is not how K3's tokenizer would spell it.
  for (const char byte : std::string_view(" The capital of Peru is Lima. The capital")) history.push_back(byte);
  EXPECT_THAT(guess_after(history), testing::StartsWith(" of"));
  history.insert(history.begin(), 3000, 0xff);
  EXPECT_NO_THROW(guess_after(history));
  EXPECT_EQ(drafter.reach({history, nullptr, 4, false}), 0U);
}

}  // namespace
}  // namespace millrace
