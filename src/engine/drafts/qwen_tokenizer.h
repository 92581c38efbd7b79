#pragma once

#include <array>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/token.h"

namespace millrace {

// Byte-level BPE as Qwen's tokenizer.json describes it.
class QwenTokenizer {
 public:
  explicit QwenTokenizer(const std::filesystem::path& folder);

  // Takes valid UTF-8. Its time is quadratic in the longest word, so keep the text to a few pages.
  std::vector<TokenId> encode(std::string_view text) const;
  // Empty for an added token, and for an id that has none.
  std::string_view bytes_of(TokenId id) const { return id < spellings_.size() ? spellings_[id] : std::string_view(); }
  size_t size() const { return id_limit_; }

 private:
  struct Merge {
    size_t rank = 0;
    TokenId result = 0;
  };

  void read(const nlohmann::json& description);
  void encode_ordinary(std::string_view text, std::vector<TokenId>& ids) const;
  void encode_piece(std::string_view piece, std::vector<TokenId>& ids) const;

  std::vector<std::string> spellings_;
  std::array<TokenId, 256> byte_ids_{};
  std::unordered_map<uint64_t, Merge> merges_;          // By both ids.
  std::vector<std::pair<std::string, TokenId>> added_;  // The longest first.
  size_t id_limit_ = 0;
};

}  // namespace millrace
