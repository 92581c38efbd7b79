#include "engine/drafts/qwen_drafter.h"

#include <utf8proc.h>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "engine/text/pieces.h"
#include "engine/text/utf8.h"
#include "storage/checkpoint/config.h"
#include "storage/checkpoint/json_numbers.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxTokenizerBytes = 64 * kMiB;

uint64_t pair_key(TokenId left, TokenId right) { return uint64_t{left} << 32 | right; }

// GPT-2's alphabet: a printable byte stands for itself, and the others follow U+00FF in their order.
std::unordered_map<char32_t, char> bytes_by_letter() {
  std::unordered_map<char32_t, char> bytes;
  char32_t next_stand_in = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    bytes[is_printable ? byte : next_stand_in++] = static_cast<char>(byte);
  }
  return bytes;
}

std::string composed(std::string_view text) {
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), static_cast<utf8proc_ssize_t>(text.size()),
                   &result, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(result, std::free);
  if (size < 0) fail("the text cannot be normalized: {}; report this", utf8proc_errmsg(size));
  return {reinterpret_cast<const char*>(result), static_cast<size_t>(size)};
}

// Older files join the two with a space.
std::pair<std::string, std::string> parts_of_merge(const nlohmann::json& merge) {
  if (merge.is_array()) return {merge.at(0), merge.at(1)};
  const auto& text = merge.get_ref<const std::string&>();
  const size_t space = text.find(' ');
  return {text.substr(0, space), text.substr(space + 1)};
}

}  // namespace

QwenTokenizer::QwenTokenizer(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "tokenizer.json";
  const nlohmann::json description = parse_config_object(read_text_file(path, kMaxTokenizerBytes), quote_path(path));
  try {
    read(description);
  } catch (const nlohmann::json::exception& error) {
    fail("{} is not Qwen's tokenizer: {}; run millrace setup-qwen", quote_path(path), quote(error.what()));
  } catch (const std::out_of_range&) {
    fail("{} has a token that Qwen's cannot have; run millrace setup-qwen", quote_path(path));
  }
}

void QwenTokenizer::read(const nlohmann::json& description) {
  const auto id_of = [this](const nlohmann::json& number) {
    const uint64_t id = whole_number_in(number);
    if (id >= kMaxVocabSize) throw std::out_of_range("id");
    id_limit_ = std::max<size_t>(id_limit_, id + 1);
    return static_cast<TokenId>(id);
  };
  const std::unordered_map<char32_t, char> alphabet = bytes_by_letter();
  const nlohmann::json& vocabulary = description.at("model").at("vocab");
  for (const auto& entry : vocabulary.items()) {
    std::string bytes;
    for (std::string_view rest = entry.key(); !rest.empty(); rest.remove_prefix(first_character(rest).size_bytes))
      bytes += alphabet.at(first_character(rest).code);
    const TokenId id = id_of(entry.value());
    if (bytes.size() == 1) byte_ids_[static_cast<uint8_t>(bytes[0])] = id;
    spellings_.resize(id_limit_);
    spellings_[id] = std::move(bytes);
  }
  for (const nlohmann::json& merge : description.at("model").at("merges")) {
    const auto [left, right] = parts_of_merge(merge);
    merges_.emplace(pair_key(id_of(vocabulary.at(left)), id_of(vocabulary.at(right))),
                    Merge{merges_.size(), id_of(vocabulary.at(left + right))});
  }
  for (const nlohmann::json& token : description.at("added_tokens")) {
    const TokenId id = id_of(token.at("id"));
    if (added_.emplace_back(token.at("content"), id).first.empty()) added_.pop_back();
    if (id < spellings_.size()) spellings_[id].clear();
  }
  std::sort(added_.begin(), added_.end(), [](const auto& a, const auto& b) { return a.first.size() > b.first.size(); });
}

std::vector<TokenId> QwenTokenizer::encode(std::string_view text) const {
  std::vector<TokenId> ids;
  for (size_t at = 0; at < text.size();) {
    const auto added = std::find_if(added_.begin(), added_.end(),
                                    [&](const auto& token) { return text.substr(at).starts_with(token.first); });
    if (added == added_.end()) {
      ++at;
      continue;
    }
    encode_ordinary(text.substr(0, at), ids);
    ids.push_back(added->second);
    text.remove_prefix(at + added->first.size());
    at = 0;
  }
  encode_ordinary(text, ids);
  return ids;
}

void QwenTokenizer::encode_ordinary(std::string_view text, std::vector<TokenId>& ids) const {
  if (text.empty()) return;
  const std::string normal = composed(text);
  for (const std::string_view piece : split_into_pieces(normal, SplitPattern::kQwen)) encode_piece(piece, ids);
}

void QwenTokenizer::encode_piece(std::string_view piece, std::vector<TokenId>& ids) const {
  std::vector<TokenId> parts;
  for (const char byte : piece) parts.push_back(byte_ids_[static_cast<uint8_t>(byte)]);
  while (true) {
    auto first = merges_.end();
    for (size_t index = 0; index + 1 < parts.size(); ++index) {
      const auto merge = merges_.find(pair_key(parts[index], parts[index + 1]));
      if (merge != merges_.end() && (first == merges_.end() || merge->second.rank < first->second.rank)) first = merge;
    }
    if (first == merges_.end()) break;
    size_t kept = 0;
    for (size_t index = 0; index < parts.size(); ++index) {
      const bool merges = index + 1 < parts.size() && pair_key(parts[index], parts[index + 1]) == first->first;
      parts[kept++] = merges ? first->second.result : parts[index];
      if (merges) ++index;
    }
    parts.resize(kept);
  }
  ids.insert(ids.end(), parts.begin(), parts.end());
}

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
