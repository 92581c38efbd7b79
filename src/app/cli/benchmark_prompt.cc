#include "app/cli/benchmark_prompt.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "app/cli/reply_printer.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"

namespace millrace {

void BenchmarkPrompt::declare(Options& options) {
  options.text("--prompt", "TEXT", prompt_.text, "Time this prompt in place of a random one");
  options.flag("--chat", is_chat_, "Send the prompt as a user's message");
  options.text("--expect-text", "TEXT", expected_text_, "Time nothing unless the output is this text");
  options.option("--expect-token-ids", "1,2,3", "Time nothing unless the output is these ids",
                 [this](const std::string& list) { expected_ids_ = parse_ids(list); });
}

void BenchmarkPrompt::check(bool full_depth, bool random_prompt, bool generated_routes) const {
  const char* expectation = expected_text_ ? "--expect-text" : "--expect-token-ids";
  if (is_chat_ && !prompt_.text) fail("--chat needs --prompt");
  if (prompt_.text && random_prompt) fail("--prompt does not go with --prompt-tokens, which makes a random prompt");
  if (full_depth && (prompt_.text || expects_output())) {
    fail("{} does not go with --full-depth", prompt_.text ? "--prompt" : expectation);
  }
  if (generated_routes && expects_output()) {
    fail("{} does not go with --generated-routes, which changes the output", expectation);
  }
}

void BenchmarkPrompt::apply(const std::filesystem::path& model_root, BenchmarkOptions& benchmark) {
  if (!prompt_.text && !expects_output()) return;
  const ModelConfig config = read_installed_config(model_root);
  stop_tokens_ = config.stop_tokens;
  if (prompt_.text || expected_text_) {
    const Tokenizer& tokenizer = tokenizer_.emplace(Tokenizer::load(metadata_folder(model_root)));
    std::ranges::copy(stop_tokens_of(tokenizer, is_chat_ && prompt_.text), std::back_inserter(stop_tokens_));
    if (prompt_.text) {
      benchmark.prompt = encode(tokenizer);
      benchmark.prompt_tokens = benchmark.prompt.size();
      check_prompt(config, benchmark.prompt);
    }
  }
  if (expects_output()) benchmark.check_output = [this](const std::vector<TokenId>& ids) { check_output(ids); };
}

std::vector<TokenId> BenchmarkPrompt::encode(const Tokenizer& tokenizer) {
  const std::string text = prompt_.read_text();
  if (text.empty()) fail("the prompt is empty; give the text to continue");
  if (!is_chat_) return tokenizer.encode(text, false);
  chat_.messages.push_back({.role = Role::kUser, .content = text});
  return encode_chat(tokenizer, chat_);
}

void BenchmarkPrompt::check_output(std::vector<TokenId> ids) const {
  constexpr const char* kRemedy = "check --prompt, --max-new and --spine, and compare with millrace run --json";
  // Decoding goes on past a stop token, so that every run does the same work, but the output ends there.
  const auto stop = std::ranges::find_first_of(ids, stop_tokens_);
  const std::vector<TokenId> spoken(ids.begin(), stop);
  if (stop != ids.end()) ids.erase(stop + 1, ids.end());
  if (expected_ids_ && ids != *expected_ids_) {
    fail("the output is the ids {}, not the expected {}, so no arm is valid; {}",
         quote(fmt::format("{}", fmt::join(ids, ","))), quote(fmt::format("{}", fmt::join(*expected_ids_, ","))),
         kRemedy);
  }
  if (!expected_text_) return;
  // A short chat never gets as far as its answer, so all that was generated counts too.
  const std::string whole = text_of(spoken, nullptr);
  const std::string answer = is_chat_ ? text_of(spoken, &chat_) : "";
  if (whole != *expected_text_ && (answer.empty() || answer != *expected_text_)) {
    fail("the output is {}, not the expected {}, so no arm is valid; {}", quote(answer.empty() ? whole : answer),
         quote(*expected_text_), kRemedy);
  }
}

std::string BenchmarkPrompt::text_of(std::span<const TokenId> ids, const ChatRequest* chat) const {
  ReplyPrinter printer(tokenizer_ ? &*tokenizer_ : nullptr, chat, /*silent=*/true);
  for (const TokenId id : ids) printer.push(id);
  printer.finish();
  return printer.message().content;
}

}  // namespace millrace
