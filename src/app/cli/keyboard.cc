#include "app/cli/keyboard.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace millrace {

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
