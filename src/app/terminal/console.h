// The terminal: results, notes and the status line, and Ctrl-C.
#pragma once

#include <cstdio>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "app/terminal/log_writer.h"
#include "base/cancellation.h"
#include "base/progress.h"
#include "base/stay_awake.h"
#include "base/stopwatch.h"

namespace millrace {

// Marks work that may take long. While it lives the machine stays awake, and the console breaks every silence, even if
// one step of the work takes minutes or a drive hangs.
class LongWork {
 public:
  // Child processes write to the terminal directly, so the console cannot know whether they are silent.
  enum class Output : uint8_t { kThroughConsole, kFromChildren };

  explicit LongWork(Output output = Output::kThroughConsole);
  LongWork(const LongWork&) = delete;
  LongWork& operator=(const LongWork&) = delete;
  ~LongWork();

 private:
  WakeLock awake_ = stay_awake();
  std::promise<void> ended_;
  std::thread reminder_;
};

// Keeps results (standard output) and progress (standard error) from garbling each other on one terminal, and keeps
// control characters in a model's text from reaching it. Thread-safe.
class Console {
 public:
  // A result, flushed at once. A failed write is an Error.
  void print(std::string_view text);
  // Text that is no part of the result, such as reasoning: dimmed, on standard error.
  void print_aside(std::string_view text);
  // Ends a line that print() or print_aside() left open on a terminal or on standard error.
  void end_line();

  // One whole line on standard error.
  void note(std::string_view line);
  void error(std::string_view message);

  // Progress. A terminal rewrites one line, below any unfinished text; a log gets a line every few seconds.
  void show_status(std::string_view line);
  // For the start of work that has no progress to show yet: at once, and only on a terminal.
  void announce(std::string_view line);
  void clear_status();
  // Repeats the status, with how long the work has taken, if nothing has been written for a few seconds of it.
  void break_silence(double work_seconds);
  // Whether a terminal's cursor is in a line of text.
  bool in_terminal_line() const;

  // For a server. From now on, a reader of standard error that stalls costs lines, and no time.
  void never_block();
  // From now on, each note begins with its time.
  void show_times();

 private:
  friend Console& console();
  Console();

  bool write_error_stream(std::string_view text);
  void write_status(std::string_view line);
  void draw_status(std::string_view line);
  void erase_status();
  void follow_text(std::string_view shown);

  bool output_to_terminal_;
  bool errors_to_terminal_;
  bool can_move_cursor_;
  bool can_dim_;

  mutable std::recursive_mutex mutex_;
  std::optional<LogWriter> log_;
  bool shows_times_ = false;
  size_t dropped_notes_ = 0;
  bool line_open_ = false;
  size_t column_ = 0;   // The cells of the cursor's row that text has filled.
  std::string status_;  // The latest, even if it came too soon to be shown.
  bool status_shown_ = false;
  Stopwatch since_status_;
  Stopwatch since_output_;
};

Console& console();

// console().note() as a Notice.
inline void note_on_console(const std::string& line) { console().note(line); }

// Shows "ACTIVITY: 1.20 GB of 15.0 GB, 950 MB/s, 14 s left", and stops the work at Ctrl-C.
ByteProgress byte_progress(std::string activity);

// What Ctrl-C requests while an InterruptScope lives.
Cancellation& interruption();

// Long work, in which Ctrl-C is a cancellation. A second Ctrl-C, or one outside the scope, ends the process as usual.
class InterruptScope {
 public:
  explicit InterruptScope(LongWork::Output output = LongWork::Output::kThroughConsole);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  LongWork work_;
};

}  // namespace millrace
