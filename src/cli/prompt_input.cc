#include "cli/prompt_input.h"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "base/file.h"
#include "cli/console.h"

namespace millrace {
namespace {

// Takes "1,2,3", and also the JSON array that `tokenize` prints.
std::vector<TokenId> parse_ids(std::string_view list) {
  const auto trim = [](std::string_view text) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
    return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  };
  list = trim(list);
  if (list.starts_with('[') && list.ends_with(']')) list = trim(list.substr(1, list.size() - 2));
  std::vector<TokenId> ids;
  for (size_t start = 0; !list.empty() && start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    const std::string_view word = trim(list.substr(start, end - start));
    const std::optional<uint64_t> id = parse_whole_number(word);
    if (!id || *id > std::numeric_limits<TokenId>::max())
      fail("token id {} is out of range or not a whole number", quote(word));
    ids.push_back(static_cast<TokenId>(*id));
    start = end + 1;
  }
  return ids;
}

// If every line ends in CRLF, an editor chose that, not the author. Mixed endings are content.
std::string with_plain_line_ends(std::string text) {
  std::string plain;
  for (const char character : text) {
    if (character == '\n') {
      if (!plain.ends_with('\r')) return text;
      plain.pop_back();
    }
    plain += character;
  }
  return plain;
}

}  // namespace

void PromptInput::declare(Options& options) {
  options.text("--prompt", "TEXT", text, "The prompt (default: standard input)");
  options.text("--prompt-file", "FILE", file, "Read the prompt from a file");
  options.option("--prompt-ids", "1,2,3", "The prompt as token ids",
                 [this](const std::string& list) { ids = parse_ids(list); });
}

void PromptInput::check_one_source() const {
  if (int{text.has_value()} + int{file.has_value()} + int{ids.has_value()} > 1) {
    fail("more than one prompt was given; use one of --prompt, --prompt-file and --prompt-ids");
  }
}

std::string PromptInput::read_text() const {
  if (text) return *text;
  if (file && *file != "-") return with_plain_line_ends(read_text_file(*file, kMaxPromptInputBytes));
  if (::isatty(STDIN_FILENO) == 1) console().note("type the prompt, then Ctrl-D");
  return with_plain_line_ends(read_standard_input(kMaxPromptInputBytes));
}

}  // namespace millrace
