#include "engine/drafts/qwen_drafter.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr size_t kMostDrafts = 8;
// The two vocabularies cut a text differently, so Qwen goes a little further.
constexpr size_t kSpareTokens = 2;
// No draft is worth a row once the text so far is this unlikely.
constexpr double kLeastProbability = 0.2;
// Qwen sees the last two or three steps' worth of K3's tokens. Its cache holds until the window moves by a step.
constexpr size_t kWindowStep = 256;
constexpr size_t kMostWindowBytes = 8 * kKiB;

}  // namespace

QwenDrafter::QwenDrafter(std::string name, const std::filesystem::path& folder, const QwenConfig& config,
                         Tokenizer k3_tokenizer, Backend& backend, const LoadedBytes& on_loaded)
    : name_(std::move(name)),
      k3_tokenizer_(std::move(k3_tokenizer)),
      tokenizer_(folder),
      model_(config, backend, open_draft_tensors(folder), on_loaded) {
  if (tokenizer_.size() > config.vocab_size)
    fail("the tokenizer in {} has more tokens than the model; run millrace setup-qwen", quote_path(folder));
}

size_t QwenDrafter::reach(const DraftQuery& query) const {
  return query.is_raw_text ? std::min(query.most_tokens, kMostDrafts) : 0;
}

std::vector<TokenId> QwenDrafter::translate_history(std::span<const TokenId> history) const {
  const size_t first = round_down(history.size() - std::min(history.size(), 2 * kWindowStep), kWindowStep);
  std::string bytes;
  for (const TokenId token : history.subspan(first)) {
    if (token < k3_tokenizer_.vocab_size()) bytes += k3_tokenizer_.bytes_of(token);
  }
  Utf8Stream stream;
  const std::string text = stream.push(bytes.substr(bytes.size() - std::min(bytes.size(), kMostWindowBytes)));
  if (!stream.finish().empty()) return {};

  std::vector<TokenId> tokens = tokenizer_.encode(text);
  constexpr size_t kRoom = QwenModel::kMaxTokens - kMostDrafts - kSpareTokens;
  if (tokens.size() > kRoom)
    tokens.erase(tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(round_up(tokens.size() - kRoom, kWindowStep)));
  return tokens;
}

QwenDrafter::Guess QwenDrafter::continue_text(std::vector<TokenId> tokens, size_t most_tokens) {
  Guess guess;
  double probability_so_far = 1;
  for (size_t count = 0; count < most_tokens && probability_so_far >= kLeastProbability; ++count) {
    const std::vector<float> logits = model_.next_logits(tokens);
    check_draft_logits(logits);
    const auto likeliest = std::max_element(logits.begin(), logits.end());
    const std::string_view bytes = tokenizer_.bytes_of(tokens.emplace_back(likeliest - logits.begin()));
    if (bytes.empty()) break;
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - *likeliest);
    guess.bytes += bytes;
    guess.probabilities.push_back(1 / total);
    guess.probabilities.resize(guess.bytes.size(), 1);
    probability_so_far /= total;
  }
  return guess;
}

// Only the new text is encoded. K3's tokens so far need then be neither canonical nor normalized.
Proposal QwenDrafter::propose(const DraftQuery& query) {
  std::vector<TokenId> tokens = translate_history(query.history);
  if (tokens.empty()) return {};
  Guess guess = continue_text(std::move(tokens), reach(query) + kSpareTokens);
  guess.bytes.resize(find_invalid_utf8(guess.bytes).value_or(guess.bytes.size()));

  Proposal proposal;
  auto next = guess.probabilities.begin();
  for (const TokenId token : k3_tokenizer_.encode(guess.bytes, false)) {
    if (proposal.size() == reach(query)) break;
    const auto end = next + static_cast<ptrdiff_t>(k3_tokenizer_.bytes_of(token).size());
    proposal.push_back({token, std::accumulate(next, end, 1.0, std::multiplies())});
    next = end;
  }
  return proposal;
}

}  // namespace millrace
