#pragma once

#include <memory>
#include <span>
#include <string>

#include "app/terminal/keyboard.h"

struct editline;
struct history;

namespace millrace {

// Reads lines from the terminal on standard input, with editing and history. The terminal's own editing would silently
// cut a line at 4,095 bytes, so it is off for as long as this exists, and what is typed between lines waits for the
// next. A paste stays in the line, with its tabs and line breaks.
class LineEditor {
 public:
  enum class Ending : uint8_t { kEnter, kCtrlC, kEndOfInput };
  struct Line {
    std::string text;
    Ending ending = Ending::kEnter;
  };

  // `commands` are lines that stand alone, even if they come as fast as a paste.
  explicit LineEditor(std::span<const std::string_view> commands = {});

  Line read(std::string prompt);
  // For the arrow keys, as read() does with each line.
  void remember(const std::string& line);
  // Lines until Ctrl-D on an empty one. Ctrl-D after text ends that line without a line break. Ctrl-C throws Cancelled.
  std::string read_to_end();

 private:
  static LineEditor& of(editline* editor);
  static char* prompt_of(editline* editor);
  static int read_key(editline* editor, wchar_t* key);
  static unsigned char insert_paste(editline* editor, int key);
  static unsigned char abandon_line(editline* editor, int key);

  std::optional<char32_t> next_character();
  bool is_command(std::string_view line) const;
  std::string with_paste_marked(const std::string& burst) const;
  void write(const char* text) const;

  TerminalGuard terminal_;
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
  std::optional<Keyboard> keyboard_;  // Once the terminal's own editing is off.
  std::span<const std::string_view> commands_;
  std::string prompt_;
  bool is_document_ = false;

  // Of the line that is being read.
  bool has_marked_paste_ = false;
  bool has_line_break_ = false;
  bool abandoned_ = false;
};

// Shows the invitation, and returns LineEditor::read_to_end().
std::string read_typed_text(std::string_view invitation);

}  // namespace millrace
