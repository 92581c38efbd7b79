#include "cli/line_editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <csignal>
#include <new>
#include <string_view>
#include <utility>

#include "base/system.h"

namespace millrace {
namespace {

constexpr int kHistoryLines = 1000;

// Asked to, a terminal sends a paste between two marks.
constexpr const char* kMarkPastes = "\x1b[?2004h";
constexpr const char* kStopMarkingPastes = "\x1b[?2004l";
constexpr const char* kPasteStart = "\x1b[200~";
constexpr std::string_view kPasteEnd = "\x1b[201~";

// In the C locale, usual in containers and over SSH, libedit would drop every character outside ASCII.
void use_utf8_locale() {
  for (const char* name : {"", "C.UTF-8", "en_US.UTF-8"}) {
    if (std::setlocale(LC_CTYPE, name) != nullptr && std::string_view(::nl_langinfo(CODESET)) == "UTF-8") return;
  }
}

// libedit edits only if its output is a terminal too, and standard error may be a log.
std::FILE* open_screen() {
  const char* name = ::isatty(STDERR_FILENO) == 1 ? nullptr : ::ttyname(STDIN_FILENO);
  std::FILE* screen = name != nullptr ? std::fopen(name, "w") : nullptr;
  return screen != nullptr ? screen : stderr;
}

unsigned char insert_paste(EditLine* editor, int /*key*/) {
  std::string text;
  for (char previous = 0; !text.ends_with(kPasteEnd);) {
    char byte = 0;
    const ssize_t count = ::read(STDIN_FILENO, &byte, 1);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return CC_EOF;
    if (byte != '\0' && (byte != '\n' || previous != '\r')) text += byte == '\r' ? '\n' : byte;
    previous = byte;
  }
  text.resize(text.size() - kPasteEnd.size());
  return ::el_insertstr(editor, text.c_str()) == 0 ? CC_REFRESH : CC_ERROR;
}

// libedit's handler restores the terminal, and takes it again on resuming.
unsigned char suspend(EditLine* /*editor*/, int /*key*/) {
  ::kill(0, SIGTSTP);
  return CC_REDISPLAY;
}

}  // namespace

LineEditor::LineEditor()
    : screen_(open_screen()), editor_(nullptr, ::el_end), history_(::history_init(), ::history_end) {
  use_utf8_locale();
  editor_.reset(::el_init("millrace", stdin, screen_, stderr));
  if (!editor_ || !history_) throw std::bad_alloc();
  HistEvent event{};
  ::history(history_.get(), &event, H_SETSIZE, kHistoryLines);

  EditLine* editor = editor_.get();
  ::el_set(editor, EL_CLIENTDATA, this);
  ::el_set(editor, EL_PROMPT, &prompt_of);
  ::el_set(editor, EL_HIST, &::history, history_.get());
  ::el_set(editor, EL_EDITOR, "emacs");
  ::el_set(editor, EL_SIGNAL, 1);
  ::el_set(editor, EL_BIND, "^I", "ed-insert", nullptr);
  ::el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  ::el_set(editor, EL_BIND, "\x1b[3~", "ed-delete-next-char", nullptr);
  // The narrow form of this call leaks its strings.
  ::el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", &insert_paste);
  ::el_set(editor, EL_BIND, kPasteStart, "insert-paste", nullptr);
  // While a line is edited, Ctrl-C and Ctrl-Z are keys, not signals, and a pasted CRLF arrives as it is.
  ::el_set(editor, EL_SETTY, "-d", "-isig", "-icrnl", "-inlcr", nullptr);
  ::el_wset(editor, EL_ADDFN, L"abandon-line", L"Abandon the line", &abandon_line);
  ::el_set(editor, EL_BIND, "^C", "abandon-line", nullptr);
  ::el_wset(editor, EL_ADDFN, L"suspend", L"Suspend the program", &suspend);
  ::el_set(editor, EL_BIND, "^Z", "suspend", nullptr);
}

LineEditor::~LineEditor() {
  editor_.reset();
  if (screen_ != stderr) std::fclose(screen_);
}

LineEditor::Line LineEditor::read(std::string prompt) {
  prompt_ = std::move(prompt);
  const bool marks_pastes = environment_variable("TERM") != "dumb";
  if (marks_pastes) write(kMarkPastes);
  int length = 0;
  const char* typed = ::el_gets(editor_.get(), &length);
  if (marks_pastes) write(kStopMarkingPastes);

  Line line{typed != nullptr ? typed : ""};
  if (std::exchange(abandoned_, false)) {
    line.ending = Ending::kCtrlC;
  } else if (typed == nullptr) {
    line.ending = Ending::kEndOfInput;
    write("\n");
  }
  if (line.text.ends_with('\n')) line.text.pop_back();
  HistEvent event{};
  if (!line.text.empty()) ::history(history_.get(), &event, H_ENTER, line.text.c_str());
  return line;
}

LineEditor& LineEditor::of(EditLine* editor) {
  void* self = nullptr;
  ::el_get(editor, EL_CLIENTDATA, &self);
  return *static_cast<LineEditor*>(self);
}

char* LineEditor::prompt_of(EditLine* editor) { return of(editor).prompt_.data(); }

unsigned char LineEditor::abandon_line(EditLine* editor, int /*key*/) {
  of(editor).abandoned_ = true;
  of(editor).write("^C\n");
  return CC_NEWLINE;
}

void LineEditor::write(const char* text) const {
  std::fputs(text, screen_);
  std::fflush(screen_);
}

}  // namespace millrace
