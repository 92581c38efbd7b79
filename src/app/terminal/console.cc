#include "app/terminal/console.h"

#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <limits>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"

namespace millrace {

LongWork::LongWork(Output output) {
  if (output == Output::kFromChildren) return;
  reminder_ = std::thread([ended = ended_.get_future(), time = Stopwatch()] {
    constexpr std::chrono::milliseconds kTick(200);
    while (ended.wait_for(kTick) != std::future_status::ready) console().break_silence(time.seconds());
  });
}

LongWork::~LongWork() {
  if (!reminder_.joinable()) return;
  ended_.set_value();
  reminder_.join();
  console().clear_status();
}

namespace {

constexpr double kTerminalStatusSeconds = 0.1;
constexpr double kLoggedStatusSeconds = 3;
constexpr double kLongestSilenceSeconds = 3.5;

std::string local_time_and_blank() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%T%z ", ::localtime_r(&now, &parts))};
}

// Shows control characters in caret notation, as `cat -v` does. The C1 controls become "^[" and their letter.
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

size_t terminal_columns() {
  winsize size{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0) return std::numeric_limits<size_t>::max();
  return size.ws_col;
}

// A terminal wraps only once a character does not fit, so this is `columns` when a row has just been filled.
size_t column_after(std::string_view text, size_t column, size_t columns) {
  constexpr size_t kTabColumns = 8;
  while (!text.empty()) {
    utf8proc_int32_t character = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                                     static_cast<utf8proc_ssize_t>(text.size()), &character);
    text.remove_prefix(length > 0 ? static_cast<size_t>(length) : 1);
    if (character == '\n') {
      column = 0;
    } else if (character == '\t') {
      column = std::max(column, std::min<size_t>(round_up(column + 1, kTabColumns), columns - 1));
    } else {
      const size_t width = length > 0 ? static_cast<size_t>(utf8proc_charwidth(character)) : 1;
      column = column + width > columns ? width : column + width;
    }
  }
  return column;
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

void Console::never_block() {
  const std::lock_guard lock(mutex_);
  log_.emplace();
}

void Console::show_times() {
  const std::lock_guard lock(mutex_);
  shows_times_ = true;
}

bool Console::write_error_stream(std::string_view text) {
  if (log_) return log_->write(text);
  std::fwrite(text.data(), 1, text.size(), stderr);
  return true;
}

void Console::print(std::string_view text) {
  if (text.empty()) return;
  const std::lock_guard lock(mutex_);
  clear_status();
  const std::string shown = output_to_terminal_ ? with_visible_controls(text, "\n\t") : std::string(text);
  if (std::fwrite(shown.data(), 1, shown.size(), stdout) != shown.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}; check where it leads", describe_errno(errno));
  }
  since_output_ = {};
  if (output_to_terminal_) follow_text(shown);
}

void Console::print_aside(std::string_view text) {
  if (text.empty()) return;
  const std::lock_guard lock(mutex_);
  clear_status();
  const std::string shown = with_visible_controls(text, "\n\t");
  write_error_stream(can_dim_ ? "\x1b[2m" + shown + "\x1b[0m" : shown);
  since_output_ = {};
  follow_text(shown);
}

void Console::follow_text(std::string_view shown) {
  if (can_move_cursor_) column_ = column_after(shown, line_open_ ? column_ : 0, terminal_columns());
  line_open_ = !shown.ends_with('\n');
}

void Console::end_line() {
  const std::lock_guard lock(mutex_);
  erase_status();
  if (line_open_) write_error_stream("\n");
  line_open_ = false;
}

bool Console::in_terminal_line() const {
  const std::lock_guard lock(mutex_);
  return line_open_ && errors_to_terminal_;
}

void Console::note(std::string_view line) {
  const std::lock_guard lock(mutex_);
  end_line();
  std::string start = shows_times_ ? local_time_and_blank() : "";
  if (dropped_notes_ > 0)
    start = fmt::format("{0}{1} lines were dropped, since nobody read the log\n{0}", start, dropped_notes_);
  dropped_notes_ = write_error_stream(start + with_visible_controls(line, "") + "\n") ? 0 : dropped_notes_ + 1;
  since_output_ = {};
}

void Console::error(std::string_view message) { note(fmt::format("millrace: {}", message)); }

void Console::show_status(std::string_view line) {
  const std::lock_guard lock(mutex_);
  status_ = line;
  if (since_status_.seconds() >= (can_move_cursor_ ? kTerminalStatusSeconds : kLoggedStatusSeconds)) write_status(line);
}

void Console::announce(std::string_view line) {
  const std::lock_guard lock(mutex_);
  status_ = line;
  if (can_move_cursor_) draw_status(line);
}

void Console::break_silence(double work_seconds) {
  const std::lock_guard lock(mutex_);
  if (std::min(work_seconds, since_output_.seconds()) < kLongestSilenceSeconds) return;
  write_status(fmt::format("{} ({} so far)", status_.empty() ? "working" : status_, format_duration(work_seconds)));
}

void Console::write_status(std::string_view line) {
  since_status_ = {};
  can_move_cursor_ ? draw_status(line) : note(line);
}

void Console::draw_status(std::string_view line) {
  // Moving the cursor would make the terminal forget that it is about to wrap.
  if (line_open_ && column_ >= terminal_columns()) end_line();
  // Wrapping is off, so that a narrow window cuts the line and it can still be erased.
  const std::string row = fmt::format("\r\x1b[K\x1b[?7l{}\x1b[?7h", with_visible_controls(line, ""));
  // Down and up first, so that the screen has scrolled before the cursor's place is saved.
  write_error_stream(line_open_ ? fmt::format("\033D\033M\0337\033D{}\0338", row) : row);
  status_shown_ = true;
  since_output_ = {};
}

void Console::erase_status() {
  if (status_shown_) write_error_stream(line_open_ ? "\0337\033D\r\x1b[K\0338" : "\r\x1b[K");
  status_shown_ = false;
}

void Console::clear_status() {
  const std::lock_guard lock(mutex_);
  erase_status();
  status_.clear();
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

namespace {

Cancellation by_keyboard;
struct sigaction outside_scope {};

void request_interruption(int /*signal*/) {
  by_keyboard.request();
  ::sigaction(SIGINT, &outside_scope, nullptr);
}

}  // namespace

Cancellation& interruption() { return by_keyboard; }

InterruptScope::InterruptScope(LongWork::Output output) : work_(output) {
  struct sigaction action {};
  ::sigaction(SIGINT, nullptr, &action);
  // Keeps the handler from outside the scope, since it may have to restore the terminal.
  if (action.sa_handler != request_interruption) outside_scope = action;
  if (outside_scope.sa_handler == SIG_IGN) outside_scope.sa_handler = SIG_DFL;
  action.sa_handler = request_interruption;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGINT, &action, nullptr);
}

InterruptScope::~InterruptScope() {
  ::sigaction(SIGINT, &outside_scope, nullptr);
  by_keyboard.clear();
}

}  // namespace millrace
