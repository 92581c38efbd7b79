// Reading keys during a reply, and leaving the terminal as it was found.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace millrace {

// Leaves the terminal on standard input as it was found: when this ends, when a signal ends the program, and while one
// suspends it. There is one at a time.
class TerminalGuard {
 public:
  TerminalGuard();
  TerminalGuard(const TerminalGuard&) = delete;
  TerminalGuard& operator=(const TerminalGuard&) = delete;
  ~TerminalGuard();

  // The terminal, for writing.
  std::FILE* screen() const { return screen_; }
  // Asks it to send each paste between kPasteStart and kPasteEnd.
  void ask_for_marked_pastes() const;

  static constexpr const char* kPasteStart = "\x1b[200~";
  static constexpr const char* kPasteEnd = "\x1b[201~";

 private:
  std::FILE* screen_;
};

// Takes in all that is typed or pasted on standard input as it comes, also while the program is busy. The terminal
// holds only a few kilobytes, and a Ctrl-C behind more than that would never arrive.
class Keyboard {
 public:
  Keyboard() : thread_([this] { listen(); }) {}
  Keyboard(const Keyboard&) = delete;
  Keyboard& operator=(const Keyboard&) = delete;
  ~Keyboard();

  // Waits for the next byte. Returns nothing once the terminal is gone.
  std::optional<char> next_byte();
  // The bytes that came without a pause after the last one taken, as those of a paste do and a typist's do not.
  std::string take_until_pause();
  // Makes these the next bytes to be taken.
  void put_back(std::string_view bytes);

 private:
  void listen();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::optional<char>> bytes_;  // An empty one is a pause.
  bool has_ended_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace millrace
