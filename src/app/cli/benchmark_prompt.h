#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "app/cli/prompt_input.h"
#include "engine/text/chat_format.h"
#include "measure/benchmark.h"

namespace millrace {

// A benchmark's own prompt, and the output that it must give. Both mean what they do to `run`.
class BenchmarkPrompt {
 public:
  void declare(Options& options);
  void check(bool full_depth, bool random_prompt, bool generated_routes) const;

  // Sets the prompt and the check of the output, which refers to this object. Needs no engine.
  void apply(const std::filesystem::path& model_root, BenchmarkOptions& benchmark);

 private:
  bool expects_output() const { return expected_text_ || expected_ids_; }
  std::vector<TokenId> encode(const Tokenizer& tokenizer);
  void check_output(std::vector<TokenId> ids) const;
  std::string text_of(std::span<const TokenId> ids, const ChatRequest* chat) const;

  PromptInput prompt_;
  bool is_chat_ = false;
  std::optional<std::string> expected_text_;
  std::optional<std::vector<TokenId>> expected_ids_;

  std::optional<Tokenizer> tokenizer_;
  ChatRequest chat_;
  std::vector<TokenId> stop_tokens_;
};

}  // namespace millrace
