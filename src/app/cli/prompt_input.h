#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "app/options/command_line.h"
#include "base/token.h"
#include "base/units.h"

namespace millrace {

// Several times the text that a million tokens hold.
inline constexpr uint64_t kMaxPromptInputBytes = 64 * kMiB;

// Takes "1,2,3", and also the JSON array that `tokenize` prints.
std::vector<TokenId> parse_ids(std::string_view list);

// Fails unless `text` is UTF-8, naming `source`.
void check_utf8(std::string_view text, std::string_view source);

// Checks the text of a file, and takes out the line ends that an editor chose.
std::string as_prompt(std::string saved, std::string_view source);

// The ways to give a prompt: at most one option, and standard input.
class PromptInput {
 public:
  std::optional<std::string> text;
  std::optional<std::filesystem::path> file;
  std::optional<std::vector<TokenId>> ids;

  void declare(Options& options);
  void check_one_source() const;
  std::string read_text() const;
  // The same, after any text that is piped or redirected to standard input besides.
  std::string read_with_piped_text();
  // Fails if a pipe that was silent when the prompt was read has brought text since, which the model has not seen.
  void refuse_late_input() const;

 private:
  bool has_silent_pipe_ = false;
};

}  // namespace millrace
