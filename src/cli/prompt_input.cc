#include "cli/prompt_input.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <limits>

#include "base/file.h"
#include "base/parsing.h"
#include "cli/console.h"
#include "text/utf8.h"

namespace millrace {
namespace {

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

std::vector<TokenId> parse_ids(std::string_view list) {
  list = trimmed(list);
  if (list.starts_with('[') && list.ends_with(']')) list = trimmed(list.substr(1, list.size() - 2));
  std::vector<TokenId> ids;
  if (list.empty()) return ids;
  for (const std::string_view word : split_list(list)) {
    const std::optional<uint64_t> id = parse_whole(word);
    if (!id || *id > std::numeric_limits<TokenId>::max())
      fail("token id {} is out of range or not a whole number", quote(word));
    ids.push_back(static_cast<TokenId>(*id));
  }
  return ids;
}

void check_utf8(std::string_view text, std::string_view source) {
  if (const auto offset = find_invalid_utf8(text)) {
    fail("{} is not valid UTF-8 at byte {}; convert it to UTF-8", source, *offset);
  }
}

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
  if (text) {
    check_utf8(*text, "--prompt");
    return *text;
  }
  const bool from_file = file && *file != "-";
  if (!from_file && ::isatty(STDIN_FILENO) == 1) console().note("type the prompt, then Ctrl-D");
  std::string saved =
      from_file ? read_text_file(*file, kMaxPromptInputBytes) : read_standard_input(kMaxPromptInputBytes);
  check_utf8(saved, from_file ? quote_path(*file) : "standard input");
  return with_plain_line_ends(std::move(saved));
}

}  // namespace millrace
