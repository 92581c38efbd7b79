#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "base/progress.h"
#include "base/stopwatch.h"

namespace millrace {

// Keeps results (standard output) and progress (standard error) from garbling each other on one terminal, and keeps
// control characters in a model's text from reaching it. One thread uses it.
class Console {
 public:
  // A result, flushed at once. A failed write is an Error.
  void print(std::string_view text);
  // Text that is no part of the result, such as reasoning: dimmed, on standard error.
  void print_aside(std::string_view text);
  // Ends a line that those two left open on a terminal or on standard error.
  void end_line();

  // One whole line on standard error.
  void note(std::string_view line);
  void error(std::string_view message);

  // Progress. A terminal rewrites one line; a log gets a line every few seconds.
  void show_status(std::string_view line);
  // For the start of work that has no progress to show yet: at once, and only on a terminal.
  void announce(std::string_view line);
  void clear_status();
  // Whether a status would have to break a line of text.
  bool in_terminal_line() const { return line_open_ && errors_to_terminal_; }

 private:
  friend Console& console();
  Console();

  bool output_to_terminal_;
  bool errors_to_terminal_;
  bool can_move_cursor_;
  bool can_dim_;
  bool line_open_ = false;
  bool status_shown_ = false;
  Stopwatch since_status_;
};

Console& console();

// A Notice.
inline void note_on_console(const std::string& line) { console().note(line); }

// Shows "ACTIVITY: 1.20 GB of 15.0 GB, 950 MB/s, 14 s left", and stops the work at Ctrl-C.
ByteProgress byte_progress(std::string activity);

}  // namespace millrace
