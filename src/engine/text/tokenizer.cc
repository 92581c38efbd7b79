#include "engine/text/tokenizer.h"

#include <algorithm>
#include <bit>
#include <queue>
#include <tuple>

#include "base/base64.h"
#include "base/file.h"
#include "base/units.h"
#include "engine/text/json.h"
#include "engine/text/pieces.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxFileBytes = 32 * kMiB;
constexpr TokenId kNoToken = std::numeric_limits<TokenId>::max();

// A run of a piece's bytes that is one token so far, stored at the offset of its first byte.
struct Part {
  size_t previous_start;
  size_t end;
  // kNoToken once the part before has absorbed it.
  TokenId id;
};

// Two neighbouring parts that together are a token.
struct Merge {
  TokenId id;
  size_t start;
  size_t end;

  bool operator>(const Merge& other) const { return std::tie(id, start) > std::tie(other.id, other.start); }
};

}  // namespace

RankTable::RankTable(size_t most_tokens) : slots_(std::bit_ceil(2 * most_tokens), kNoToken) {}

RankTable RankTable::load(const std::filesystem::path& path) {
  const std::string text = read_text_file(path, kMaxFileBytes);
  if (text.starts_with("version https://git-lfs")) {
    fail("{} is only a Git LFS pointer; run git lfs pull, or download the file itself", quote_path(path));
  }
  RankTable table(static_cast<size_t>(std::count(text.begin(), text.end(), '\n')) + 1);
  size_t line_number = 1;
  for (size_t start = 0; start < text.size(); ++line_number) {
    const size_t end = std::min(text.find('\n', start), text.size());
    std::string_view line = std::string_view(text).substr(start, end - start);
    start = end + 1;
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.empty()) continue;
    if (const auto problem = table.add_line(line)) {
      fail("line {} of {} {}; download the file again", line_number, quote_path(path), *problem);
    }
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (!table.find(std::string(1, static_cast<char>(byte)))) {
      fail("{} has no token for the byte 0x{:02x}; download the file again", quote_path(path), byte);
    }
  }
  return table;
}

std::optional<std::string> RankTable::add_line(std::string_view line) {
  const size_t space = line.find(' ');
  const std::string token = from_base64(line.substr(0, space)).value_or("");
  if (space == std::string_view::npos || token.empty()) return "is not a token in base64, a space and a rank";
  bytes_ += token;
  const auto id = static_cast<TokenId>(size());
  const std::string_view rank = line.substr(space + 1);
  if (rank != std::to_string(id)) return fmt::format("has the rank {} where {} is due", quote(rank), id);

  offsets_.push_back(static_cast<uint32_t>(bytes_.size()));
  TokenId& slot = slots_[slot_of(bytes_of(id))];
  if (slot != kNoToken) return fmt::format("repeats the token of rank {}", slot);
  slot = id;
  return std::nullopt;
}

size_t RankTable::slot_of(std::string_view bytes) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(bytes) & mask;
  while (slots_[slot] != kNoToken && bytes_of(slots_[slot]) != bytes) slot = (slot + 1) & mask;
  return slot;
}

std::optional<TokenId> RankTable::find(std::string_view bytes) const {
  const TokenId id = slots_[slot_of(bytes)];
  return id == kNoToken ? std::nullopt : std::optional(id);
}

void RankTable::encode_piece(std::string_view piece, std::vector<TokenId>& ids) const {
  if (const auto id = find(piece)) {
    ids.push_back(*id);
    return;
  }
  std::vector<Part> parts(piece.size());
  for (size_t at = 0; at < piece.size(); ++at) parts[at] = {at - 1, at + 1, slots_[slot_of(piece.substr(at, 1))]};

  std::priority_queue<Merge, std::vector<Merge>, std::greater<>> merges;
  const auto offer_merge_with_next = [&](size_t start) {
    if (parts[start].end == piece.size()) return;
    const size_t end = parts[parts[start].end].end;
    if (const auto id = find(piece.substr(start, end - start))) merges.push({*id, start, end});
  };
  for (size_t start = 0; start < piece.size(); ++start) offer_merge_with_next(start);

  while (!merges.empty()) {
    const Merge merge = merges.top();
    merges.pop();
    Part& left = parts[merge.start];
    // An offer lapses when either of its parts takes part in another merge.
    if (left.id == kNoToken || left.end == piece.size() || parts[left.end].end != merge.end) continue;
    parts[left.end].id = kNoToken;
    left.id = merge.id;
    left.end = merge.end;
    if (merge.end < piece.size()) parts[merge.end].previous_start = merge.start;
    if (merge.start > 0) offer_merge_with_next(left.previous_start);
    offer_merge_with_next(merge.start);
  }
  for (size_t start = 0; start < piece.size(); start = parts[start].end) ids.push_back(parts[start].id);
}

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
