#include "app/terminal/keyboard.h"

#include <poll.h>
#include <termios.h>
#include <unistd.h>
#include <array>
#include <cerrno>
#include <csignal>
#include <string_view>

#include "base/system.h"

namespace millrace {
namespace {

constexpr std::array kLeavingSignals = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};

// A signal's handler reads these.
termios usual_modes;
int marking_descriptor = -1;  // None for a terminal that would show the request as text.

void set_paste_marks(bool are_wanted) {
  const std::string_view request = are_wanted ? "\x1b[?2004h" : "\x1b[?2004l";
  if (marking_descriptor < 0) return;
  [[maybe_unused]] const ssize_t written = ::write(marking_descriptor, request.data(), request.size());
}

void restore_terminal() {
  set_paste_marks(false);
  ::tcsetattr(STDIN_FILENO, TCSANOW, &usual_modes);
}

void leave_terminal(int signal) {
  const int earlier_errno = errno;
  termios own_modes{};
  ::tcgetattr(STDIN_FILENO, &own_modes);
  restore_terminal();
  struct sigaction usual_action {};
  struct sigaction own_action {};
  ::sigaction(signal, &usual_action, &own_action);
  ::raise(signal);

  // The program was suspended and has now been resumed.
  ::sigaction(signal, &own_action, nullptr);
  ::tcsetattr(STDIN_FILENO, TCSANOW, &own_modes);
  set_paste_marks(true);
  errno = earlier_errno;
}

// A signal that is ignored, as under nohup, stays so.
void replace_handlers(void (*from)(int), void (*to)(int)) {
  for (const int signal : kLeavingSignals) {
    struct sigaction action {};
    if (::sigaction(signal, nullptr, &action) != 0 || action.sa_handler != from) continue;
    action.sa_handler = to;
    action.sa_flags = SA_NODEFER | SA_RESTART;
    ::sigaction(signal, &action, nullptr);
  }
}

// Opens the terminal itself, since standard error may be redirected to a log.
std::FILE* open_screen() {
  const char* name = ::isatty(STDERR_FILENO) == 1 ? nullptr : ::ttyname(STDIN_FILENO);
  std::FILE* screen = name != nullptr ? std::fopen(name, "w") : nullptr;
  return screen != nullptr ? screen : stderr;
}

}  // namespace

TerminalGuard::TerminalGuard() : screen_(open_screen()) {
  ::tcgetattr(STDIN_FILENO, &usual_modes);
  marking_descriptor = environment_variable("TERM") == "dumb" ? -1 : ::fileno(screen_);
  replace_handlers(SIG_DFL, leave_terminal);
}

TerminalGuard::~TerminalGuard() {
  restore_terminal();
  replace_handlers(leave_terminal, SIG_DFL);
  if (screen_ != stderr) std::fclose(screen_);
}

void TerminalGuard::ask_for_marked_pastes() const {
  std::fflush(screen_);
  set_paste_marks(true);
}

Keyboard::~Keyboard() {
  is_stopping_ = true;
  thread_.join();
}

void Keyboard::listen() {
  constexpr int kPauseMilliseconds = 100;
  std::array<char, 4096> buffer{};
  for (bool owes_pause = false; !is_stopping_;) {
    pollfd input{STDIN_FILENO, POLLIN, 0};
    const int ready = ::poll(&input, 1, kPauseMilliseconds);
    const ssize_t count = ready > 0 ? ::read(STDIN_FILENO, buffer.data(), buffer.size()) : ready;
    if (count < 0 && (errno == EINTR || errno == EAGAIN)) continue;

    const std::lock_guard lock(mutex_);
    if (count > 0) bytes_.insert(bytes_.end(), buffer.begin(), buffer.begin() + count);
    if (count <= 0 && owes_pause) bytes_.emplace_back();
    owes_pause = count > 0;
    has_ended_ = ready != 0 && count <= 0;
    changed_.notify_one();
    if (has_ended_) return;
  }
}

std::optional<char> Keyboard::next_byte() {
  std::unique_lock lock(mutex_);
  std::optional<char> byte;
  while (!byte) {
    changed_.wait(lock, [this] { return has_ended_ || !bytes_.empty(); });
    if (bytes_.empty()) break;
    byte = bytes_.front();
    bytes_.pop_front();
  }
  return byte;
}

std::string Keyboard::take_until_pause() {
  std::unique_lock lock(mutex_);
  for (std::string burst;;) {
    changed_.wait(lock, [this] { return has_ended_ || !bytes_.empty(); });
    const std::optional<char> byte = bytes_.empty() ? std::nullopt : bytes_.front();
    if (!byte) return burst;
    burst += *byte;
    bytes_.pop_front();
  }
}

void Keyboard::put_back(std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  bytes_.insert(bytes_.begin(), bytes.begin(), bytes.end());
}

}  // namespace millrace
