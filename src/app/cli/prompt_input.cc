#include "app/cli/prompt_input.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <limits>

#include "app/terminal/console.h"
#include "app/terminal/line_editor.h"
#include "base/file.h"
#include "base/units.h"
#include "engine/text/utf8.h"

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

std::string read_piped_prompt() { return as_prompt(read_standard_input(kMaxPromptInputBytes), "standard input"); }

bool is_standard_input(const std::filesystem::path& path) {
  struct stat input {};
  struct stat other {};
  return ::fstat(STDIN_FILENO, &input) == 0 && ::stat(path.c_str(), &other) == 0 && input.st_dev == other.st_dev &&
         input.st_ino == other.st_ino;
}

// Whether standard input is a file or a pipe, and so neither a terminal nor a device such as /dev/null.
bool can_hold_a_document() {
  struct stat input {};
  return ::fstat(STDIN_FILENO, &input) == 0 &&
         (S_ISREG(input.st_mode) || S_ISFIFO(input.st_mode) || S_ISSOCK(input.st_mode));
}

// Whether standard input is some program's standard output. Only a system with /proc tells.
bool is_in_a_pipeline() {
  std::error_code error;
  for (std::filesystem::directory_iterator process("/proc", error), end; !error && process != end;
       process.increment(error)) {
    const std::string name = process->path().filename();
    // A socket may be both streams of this very process.
    if (parse_whole<pid_t>(name).value_or(::getpid()) != ::getpid() && is_standard_input(process->path() / "fd/1"))
      return true;
  }
  return false;
}

// A program in a pipeline may take its time. But ssh, build tools and libraries that start programs also hand over
// pipes, which they never write to or close. Returns false for such a pipe.
bool wait_for_piped_text() {
  constexpr int kPatienceMilliseconds = 5000;
  const auto has_text_or_end = [](int milliseconds) {
    pollfd input{STDIN_FILENO, POLLIN, 0};
    return ::poll(&input, 1, milliseconds) != 0;
  };
  if (has_text_or_end(0)) return true;
  console().announce("waiting for standard input");
  const bool has_come = has_text_or_end(kPatienceMilliseconds);
  console().clear_status();
  if (has_come) return true;
  if (!is_in_a_pipeline()) return has_text_or_end(0);
  console().note("waiting for standard input; if it holds no part of the prompt, add < /dev/null");
  return true;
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

std::string as_prompt(std::string saved, std::string_view source) {
  check_utf8(saved, source);
  return with_plain_line_ends(std::move(saved));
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
  if (!from_file && ::isatty(STDIN_FILENO) == 1) return read_typed_text("type the prompt, then Ctrl-D");
  return from_file ? as_prompt(read_text_file(*file, kMaxPromptInputBytes), quote_path(*file)) : read_piped_prompt();
}

std::string PromptInput::read_with_piped_text() {
  std::string own = read_text();
  const bool is_read_already = !text && (!file || *file == "-" || is_standard_input(*file));
  if (is_read_already || !can_hold_a_document()) return own;
  has_silent_pipe_ = !wait_for_piped_text();
  if (has_silent_pipe_) return own;
  const std::string piped = read_piped_prompt();
  return piped + (piped.empty() || own.empty() ? "" : " ") + own;
}

void PromptInput::refuse_late_input() const {
  int waiting_bytes = 0;
  if (has_silent_pipe_ && ::ioctl(STDIN_FILENO, FIONREAD, &waiting_bytes) == 0 && waiting_bytes > 0)
    fail("text came on standard input too late to be part of the prompt; save it, and give it with < FILE");
}

}  // namespace millrace
