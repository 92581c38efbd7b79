#pragma once

#include "engine/drafts/drafter.h"
#include "engine/drafts/qwen_model.h"
#include "engine/drafts/qwen_tokenizer.h"
#include "engine/text/tokenizer.h"

namespace millrace {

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
