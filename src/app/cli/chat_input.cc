#include "app/cli/chat_input.h"

#include <cerrno>
#include <cstdio>
#include <utility>

#include "app/cli/prompt_input.h"
#include "app/terminal/console.h"
#include "base/file.h"
#include "base/system.h"

namespace millrace {
namespace {

std::optional<std::string> read_piped_line() {
  std::string line;
  int character = 0;
  while ((character = std::getchar()) != EOF && character != '\n') {
    if (line.size() == kMaxPromptInputBytes)
      fail("a line is longer than the limit of {}; shorten it", format_bytes(kMaxPromptInputBytes));
    line += static_cast<char>(character);
  }
  if (std::ferror(stdin) != 0) fail("cannot read standard input: {}; check where it comes from", describe_errno(errno));
  if (character == EOF && line.empty()) return std::nullopt;
  line.erase(0, byte_order_mark_bytes(line));
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

}  // namespace

std::optional<std::string> read_chat_message(LineEditor* editor) {
  std::optional<std::string> message;
  bool offered_to_leave = false;
  while (true) {
    std::optional<std::string> line;
    if (editor == nullptr) {
      line = read_piped_line();
    } else if (LineEditor::Line typed = editor->read(message ? "  " : "> ");
               typed.ending == LineEditor::Ending::kEnter) {
      line = std::move(typed.text);
    } else if (typed.ending == LineEditor::Ending::kCtrlC) {
      // One Ctrl-C too many for a reply must not cost the conversation.
      const bool was_empty = !message && typed.text.empty();
      if (std::exchange(offered_to_leave, was_empty) && was_empty) throw Cancelled();
      if (was_empty) console().note("[Ctrl-C again leaves]");
      message.reset();
      continue;
    }
    if (!line) return message;
    message = message.value_or("") + *line;
    if (!message->ends_with('\\')) return message;
    message->back() = '\n';
  }
}

std::optional<TypedCommand> as_chat_command(std::string_view message) {
  const std::string name = lower_case(message.substr(0, message.find_first_of(" \t\r\n")));
  if (!name.starts_with('/') ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789?_-", 1) != std::string::npos)
    return std::nullopt;
  return TypedCommand{name, std::string(trimmed(message.substr(name.size())))};
}

// Terminals quote a file that is dropped on them, or escape its blanks.
std::filesystem::path typed_path(std::string_view typed) {
  if (!is_absent(typed)) return typed;
  std::string path;
  if (typed.size() > 1 && (typed.front() == '"' || typed.front() == '\'') && typed.back() == typed.front()) {
    path = typed.substr(1, typed.size() - 2);
  } else {
    for (size_t at = 0; at < typed.size(); ++at) path += typed[typed[at] == '\\' && at + 1 < typed.size() ? ++at : at];
  }
  return with_home_expanded(path);
}

}  // namespace millrace
