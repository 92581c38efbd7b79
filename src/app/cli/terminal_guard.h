#pragma once

#include <cstdio>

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

}  // namespace millrace
