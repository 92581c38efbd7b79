#pragma once

#include <cstdio>
#include <memory>
#include <string>

struct editline;
struct history;

namespace millrace {

// Reads lines from the terminal on standard input, with editing and history. The terminal's own editing would silently
// cut a line at 4,095 bytes. A paste stays in the line, with its tabs and line breaks.
class LineEditor {
 public:
  enum class Ending : uint8_t { kEnter, kCtrlC, kEndOfInput };
  struct Line {
    std::string text;
    Ending ending = Ending::kEnter;
  };

  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  Line read(std::string prompt);

 private:
  static LineEditor& of(editline* editor);
  static char* prompt_of(editline* editor);
  static unsigned char abandon_line(editline* editor, int key);

  void write(const char* text) const;

  std::FILE* screen_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::string prompt_;
  bool abandoned_ = false;
};

}  // namespace millrace
