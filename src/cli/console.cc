#include "cli/console.h"

#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/interrupt.h"

namespace millrace {
namespace {

constexpr double kTerminalStatusSeconds = 0.1;
constexpr double kLoggedStatusSeconds = 3;

void write_error_stream(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

// In caret notation, as `cat -v` shows them. The C1 controls become "^[" and their letter.
std::string with_visible_controls(std::string_view text, std::string_view harmless) {
  std::string shown;
  for (size_t index = 0; index < text.size(); ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    if (byte == 0xc2 && index + 1 < text.size() && (text[index + 1] & 0xe0) == 0x80) {
      shown += {'^', '[', static_cast<char>(text[++index] ^ 0xc0)};
    } else if ((byte < 0x20 || byte == 0x7f) && harmless.find(text[index]) == std::string_view::npos) {
      shown += {'^', static_cast<char>(byte ^ 0x40)};
    } else {
      shown += text[index];
    }
  }
  return shown;
}

}  // namespace

Console::Console()
    : output_to_terminal_(::isatty(STDOUT_FILENO) == 1),
      errors_to_terminal_(::isatty(STDERR_FILENO) == 1),
      can_move_cursor_(errors_to_terminal_ && environment_variable("TERM") != "dumb"),
      can_dim_(can_move_cursor_ && !environment_variable("NO_COLOR")) {}

Console& console() {
  static Console instance;
  return instance;
}

void Console::print(std::string_view text) {
  if (text.empty()) return;
  clear_status();
  const std::string shown = output_to_terminal_ ? with_visible_controls(text, "\n\t") : std::string(text);
  if (std::fwrite(shown.data(), 1, shown.size(), stdout) != shown.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}; check where it leads", describe_errno(errno));
  }
  if (output_to_terminal_) line_open_ = !text.ends_with('\n');
}

void Console::print_aside(std::string_view text) {
  if (text.empty()) return;
  clear_status();
  const std::string shown = with_visible_controls(text, "\n\t");
  write_error_stream(can_dim_ ? "\x1b[2m" + shown + "\x1b[0m" : shown);
  line_open_ = !text.ends_with('\n');
}

void Console::end_line() {
  clear_status();
  if (line_open_) write_error_stream("\n");
  line_open_ = false;
}

void Console::note(std::string_view line) {
  end_line();
  write_error_stream(with_visible_controls(line, "") + "\n");
}

void Console::error(std::string_view message) { note(fmt::format("millrace: {}", message)); }

void Console::show_status(std::string_view line) {
  if (since_status_.seconds() < (can_move_cursor_ ? kTerminalStatusSeconds : kLoggedStatusSeconds)) return;
  since_status_ = {};
  if (!can_move_cursor_) return note(line);
  announce(line);
}

void Console::announce(std::string_view line) {
  if (!can_move_cursor_) return;
  if (line_open_) end_line();
  // Wrapping is off, so that a narrow window cuts the line and it can still be erased.
  write_error_stream(fmt::format("\r\x1b[K\x1b[?7l{}\x1b[?7h", with_visible_controls(line, "")));
  status_shown_ = true;
}

void Console::clear_status() {
  if (status_shown_) write_error_stream("\r\x1b[K");
  status_shown_ = false;
}

ByteProgress byte_progress(std::string activity) {
  return [activity = std::move(activity), time = Stopwatch()](uint64_t done_bytes, uint64_t total_bytes) mutable {
    interruption().throw_if_requested();
    if (done_bytes == 0) {
      time = {};  // The work may begin long after this was made.
      return;
    }
    const double rate = static_cast<double>(done_bytes) / time.seconds();
    console().show_status(fmt::format("{}: {} of {}, {}, {} left", activity, format_bytes(done_bytes),
                                      format_bytes(total_bytes), format_rate(rate),
                                      format_duration(static_cast<double>(total_bytes - done_bytes) / rate)));
  };
}

}  // namespace millrace
