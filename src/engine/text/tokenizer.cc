#include "engine/text/tokenizer.h"

#include <algorithm>

#include "base/file.h"
#include "base/parsing.h"
#include "base/units.h"
#include "engine/text/json.h"
#include "engine/text/pieces.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxConfigBytes = kMiB;

std::vector<std::string> read_special_spellings(const std::filesystem::path& path, size_t first_id) {
  std::vector<std::string> spellings(Tokenizer::kSpecialTokens);
  for (size_t index = 0; index < spellings.size(); ++index) {
    spellings[index] = fmt::format("<|reserved_token_{}|>", first_id + index);
  }
  const Json config = parse_json(read_text_file(path, kMaxConfigBytes), quote_path(path));
  const Json& named = config["added_tokens_decoder"];
  if (named.type != Json::Type::kObject) {
    fail("{} has no added_tokens_decoder object; download the file again", quote_path(path));
  }
  for (size_t member = 0; member < named.keys.size(); ++member) {
    const std::string& key = named.keys[member];
    const std::optional<size_t> id = parse_whole<size_t>(key);
    if (!id || *id < first_id || *id >= first_id + spellings.size()) {
      fail("{} names the token {}, but the special ids after tiktoken.model are {} to {}; download both files again",
           quote_path(path), quote(key), first_id, first_id + spellings.size() - 1);
    }
    const Json& content = named.items[member]["content"];
    if (content.type != Json::Type::kString || content.text.empty()) {
      fail("{} gives no content for the token {}; download the file again", quote_path(path), *id);
    }
    spellings[*id - first_id] = content.text;
  }
  return spellings;
}

}  // namespace

Tokenizer Tokenizer::load(const std::filesystem::path& model_root) {
  Tokenizer tokenizer(RankTable::load(model_root / "tiktoken.model"));
  tokenizer.load_special_tokens(model_root / "tokenizer_config.json");
  for (TokenId id = 0; id < tokenizer.vocab_size(); ++id)
    tokenizer.longest_token_bytes_ = std::max(tokenizer.longest_token_bytes_, tokenizer.bytes_of(id).size());
  return tokenizer;
}

void Tokenizer::load_special_tokens(const std::filesystem::path& config_path) {
  special_spellings_ = read_special_spellings(config_path, ranks_.size());
  auto id = static_cast<TokenId>(ranks_.size());
  for (const std::string& spelling : special_spellings_) {
    const auto next = special_ids_.lower_bound(spelling);
    if (special_at_start_of(spelling) || (next != special_ids_.end() && next->first.starts_with(spelling))) {
      fail("the special token {} in {} cannot be told from another; download the file again", quote(spelling),
           quote_path(config_path));
    }
    special_ids_.emplace(spelling, id++);
    special_first_bytes_.set(static_cast<uint8_t>(spelling[0]));
  }
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool allow_special, size_t context_tokens) const {
  std::vector<TokenId> ids;
  append_ids(text, allow_special, context_tokens, ids);
  return ids;
}

void Tokenizer::append_ids(std::string_view text, bool allow_special, size_t context_tokens,
                           std::vector<TokenId>& ids) const {
  const size_t most_tokens = context_tokens + kCountedBeyondContext;
  if (ids.size() + text.size() / longest_token_bytes_ > most_tokens) throw PromptTooLong(context_tokens);
  if (const auto offset = find_invalid_utf8(text)) {
    fail("the text is not valid UTF-8 at byte {}; convert it to UTF-8", *offset);
  }
  for (const std::string_view chunk : cut_into_chunks(text)) {
    if (allow_special) {
      encode_with_special(chunk, ids);
    } else {
      encode_ordinary(chunk, ids);
    }
    if (ids.size() > most_tokens) throw PromptTooLong(context_tokens);
  }
}

std::optional<TokenId> Tokenizer::special_at_start_of(std::string_view text) const {
  if (!special_first_bytes_[static_cast<uint8_t>(text[0])]) return std::nullopt;
  // Since none is a prefix of another, only the last spelling that does not sort after the text can begin it.
  auto candidate = special_ids_.upper_bound(text);
  if (candidate == special_ids_.begin()) return std::nullopt;
  --candidate;
  return text.starts_with(candidate->first) ? std::optional(candidate->second) : std::nullopt;
}

void Tokenizer::encode_with_special(std::string_view chunk, std::vector<TokenId>& ids) const {
  size_t ordinary_start = 0;
  for (size_t at = 0; at < chunk.size();) {
    if (const auto id = special_at_start_of(chunk.substr(at))) {
      encode_ordinary(chunk.substr(ordinary_start, at - ordinary_start), ids);
      ids.push_back(*id);
      at += bytes_of(*id).size();
      ordinary_start = at;
    } else {
      ++at;
    }
  }
  encode_ordinary(chunk.substr(ordinary_start), ids);
}

void Tokenizer::encode_ordinary(std::string_view text, std::vector<TokenId>& ids) const {
  for (const std::string_view piece : split_into_pieces(text)) ranks_.encode_piece(piece, ids);
}

std::string_view Tokenizer::bytes_of(TokenId id) const {
  if (id >= vocab_size()) fail("the token id {} is out of range; use ids from 0 to {}", id, vocab_size() - 1);
  return is_special(id) ? std::string_view(special_spellings_[id - ranks_.size()]) : ranks_.bytes_of(id);
}

std::string Tokenizer::decode(std::span<const TokenId> ids) const {
  Utf8Stream stream;
  std::string text;
  for (const TokenId id : ids) text += stream.push(bytes_of(id));
  text += stream.finish();
  return text;
}

std::optional<TokenId> Tokenizer::special_id(std::string_view spelling) const {
  const auto found = special_ids_.find(spelling);
  return found == special_ids_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace millrace
