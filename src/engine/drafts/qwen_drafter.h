// Drafting with Qwen3, whose tokens are not K3's.
#pragma once

#include <array>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/token.h"
#include "engine/drafts/drafter.h"
#include "engine/drafts/qwen_model.h"
#include "engine/text/tokenizer.h"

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

// Lets Qwen3 continue the end of a raw text, and spells that in K3's tokens.
class QwenDrafter final : public Drafter {
 public:
  QwenDrafter(std::string name, const std::filesystem::path& folder, const QwenConfig& config, Tokenizer k3_tokenizer,
              Backend& backend, const LoadedBytes& on_loaded);

  std::string name() const override { return name_; }
  size_t reach(const DraftQuery& query) const override;
  Proposal propose(const DraftQuery& query) override;

 private:
  // Text, and the probability of the Qwen token that begins at each byte, or else 1.
  struct Guess {
    std::string bytes;
    std::vector<double> probabilities;
  };

  // Empty if the history ends within a character.
  std::vector<TokenId> translate_history(std::span<const TokenId> history) const;
  Guess continue_text(std::vector<TokenId> tokens, size_t most_tokens);

  std::string name_;
  Tokenizer k3_tokenizer_;
  QwenTokenizer tokenizer_;
  QwenModel model_;
};

}  // namespace millrace
