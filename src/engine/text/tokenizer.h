// K3's tokenizer: its table of ranks, and byte-pair encoding with it.
#pragma once

#include <bitset>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/token.h"

namespace millrace {

// The ordinary tokens of a tiktoken file. A token's id is its rank: the lower, the earlier it merges.
class RankTable {
 public:
  static RankTable load(const std::filesystem::path& path);

  size_t size() const { return offsets_.size() - 1; }
  std::string_view bytes_of(TokenId id) const {
    return std::string_view(bytes_).substr(offsets_[id], offsets_[id + 1] - offsets_[id]);
  }
  std::optional<TokenId> find(std::string_view bytes) const;

  // Appends the byte-pair encoding of `piece`, in O(n log n).
  void encode_piece(std::string_view piece, std::vector<TokenId>& ids) const;

 private:
  explicit RankTable(size_t most_tokens);

  // Returns what is wrong with the line, if anything.
  std::optional<std::string> add_line(std::string_view line);
  // The slot that holds these bytes, or the empty one where they belong.
  size_t slot_of(std::string_view bytes) const;

  std::string bytes_;
  std::vector<uint32_t> offsets_ = {0};
  // Open addressing, at most half full: unlike a map of strings, it is built without an allocation for each token.
  std::vector<TokenId> slots_;
};

inline constexpr size_t kAnyContext = std::numeric_limits<uint32_t>::max();

// A prompt is so far beyond the context that its tokens were not counted to the end.
class PromptTooLong : public Error {
 public:
  explicit PromptTooLong(size_t context_tokens)
      : Error(fmt::format("the prompt's tokens do not fit the model's context of {}; shorten the prompt",
                          context_tokens)) {}
};

// Kimi K3's tokenizer: the ordinary tokens of tiktoken.model, then 256 special ones. Safe to share between threads.
class Tokenizer {
 public:
  static constexpr size_t kSpecialTokens = 256;
  static constexpr size_t kCountedBeyondContext = 65536;

  // Reads only tiktoken.model and tokenizer_config.json.
  static Tokenizer load(const std::filesystem::path& model_root);

  // Without `allow_special`, the spelling of a special token is text like any other. Adds no BOS or EOS. Invalid UTF-8
  // is an Error. Time and memory are bounded by `context_tokens`: a little beyond them the ids are still given, so that
  // a refusal can say how many there are, and further beyond it throws PromptTooLong.
  std::vector<TokenId> encode(std::string_view text, bool allow_special, size_t context_tokens = kAnyContext) const;
  // The same for a further part of the prompt that `ids` begin.
  void append_ids(std::string_view text, bool allow_special, size_t context_tokens, std::vector<TokenId>& ids) const;

  // May be part of a character: see Utf8Stream. A special token gives its spelling. An id out of range is an Error.
  std::string_view bytes_of(TokenId id) const;
  // Valid UTF-8, with U+FFFD where the bytes are not.
  std::string decode(std::span<const TokenId> ids) const;

  // Their ids come before the special ones.
  size_t ordinary_tokens() const { return ranks_.size(); }
  size_t vocab_size() const { return ranks_.size() + kSpecialTokens; }
  size_t longest_token_bytes() const { return longest_token_bytes_; }
  bool is_special(TokenId id) const { return id >= ranks_.size() && id < vocab_size(); }
  std::optional<TokenId> special_id(std::string_view spelling) const;

 private:
  explicit Tokenizer(RankTable ranks) : ranks_(std::move(ranks)) {}

  void load_special_tokens(const std::filesystem::path& config_path);
  std::optional<TokenId> special_at_start_of(std::string_view text) const;
  void encode_with_special(std::string_view chunk, std::vector<TokenId>& ids) const;
  void encode_ordinary(std::string_view text, std::vector<TokenId>& ids) const;

  RankTable ranks_;
  std::vector<std::string> special_spellings_;
  // No spelling is a prefix of another.
  std::map<std::string, TokenId, std::less<>> special_ids_;
  std::bitset<256> special_first_bytes_;
  size_t longest_token_bytes_ = 0;
};

}  // namespace millrace
