#include "app/terminal/line_editor.h"

#include <histedit.h>
#include <langinfo.h>

#include <algorithm>
#include <clocale>
#include <csignal>
#include <new>
#include <utility>

#include "app/terminal/console.h"
#include "base/cancellation.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr int kHistoryLines = 1000;
constexpr char32_t kCtrlD = 4;

// In the C locale, usual in containers and over SSH, libedit would drop every character outside ASCII.
void use_utf8_locale() {
  for (const char* name : {"", "C.UTF-8", "en_US.UTF-8"}) {
    if (std::setlocale(LC_CTYPE, name) != nullptr && std::string_view(::nl_langinfo(CODESET)) == "UTF-8") return;
  }
}

bool is_editing_key(unsigned char byte) { return byte < '\t' || (byte > '\r' && byte < ' ') || byte == 0x7f; }

unsigned char suspend(EditLine* /*editor*/, int /*key*/) {
  ::kill(0, SIGTSTP);
  return CC_REDISPLAY;
}

}  // namespace

LineEditor::LineEditor(std::span<const std::string_view> commands)
    : history_(::history_init(), ::history_end), editor_(nullptr, ::el_end), commands_(commands) {
  use_utf8_locale();
  editor_.reset(::el_init("millrace", stdin, terminal_.screen(), stderr));
  if (!editor_ || !history_) throw std::bad_alloc();
  HistEvent event{};
  ::history(history_.get(), &event, H_SETSIZE, kHistoryLines);

  EditLine* editor = editor_.get();
  ::el_set(editor, EL_CLIENTDATA, this);
  ::el_set(editor, EL_PROMPT, &prompt_of);
  ::el_set(editor, EL_HIST, &::history, history_.get());
  ::el_set(editor, EL_EDITOR, "emacs");
  ::el_wset(editor, EL_GETCFN, &read_key);
  ::el_set(editor, EL_BIND, "^I", "ed-insert", nullptr);
  ::el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  ::el_set(editor, EL_BIND, "\x1b[3~", "ed-delete-next-char", nullptr);
  // The narrow form of this call leaks its strings.
  ::el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", &insert_paste);
  ::el_set(editor, EL_BIND, TerminalGuard::kPasteStart, "insert-paste", nullptr);
  // While a line is edited, Ctrl-C and Ctrl-Z are keys, not signals, and a pasted CRLF arrives as it is.
  ::el_set(editor, EL_SETTY, "-d", "-isig", "-icrnl", "-inlcr", nullptr);
  // Between lines they are signals, but the terminal does nothing else to what is typed.
  ::el_set(editor, EL_SETTY, "-x", "-icanon", "-echo", "-iexten", "-icrnl", "+noflsh", nullptr);
  ::el_wset(editor, EL_ADDFN, L"abandon-line", L"Abandon the line", &abandon_line);
  ::el_set(editor, EL_BIND, "^C", "abandon-line", nullptr);
  ::el_wset(editor, EL_ADDFN, L"suspend", L"Suspend the program", &suspend);
  ::el_set(editor, EL_BIND, "^Z", "suspend", nullptr);
  keyboard_.emplace();
}

LineEditor::Line LineEditor::read(std::string prompt) {
  prompt_ = std::move(prompt);
  has_marked_paste_ = has_line_break_ = false;
  terminal_.ask_for_marked_pastes();
  int length = 0;
  const char* typed = ::el_gets(editor_.get(), &length);

  Line line{typed != nullptr ? typed : ""};
  if (std::exchange(abandoned_, false)) {
    line.ending = Ending::kCtrlC;
  } else if (typed == nullptr) {
    line.ending = Ending::kEndOfInput;
    write("\n");
  }
  if (line.text.ends_with('\n')) line.text.pop_back();
  remember(line.text);
  return line;
}

void LineEditor::remember(const std::string& line) {
  HistEvent event{};
  if (!line.empty()) ::history(history_.get(), &event, H_ENTER, line.c_str());
}

std::string LineEditor::read_to_end() {
  is_document_ = true;
  for (std::string text;;) {
    const Line line = read("");
    if (line.ending == Ending::kCtrlC) throw Cancelled();
    if (line.ending == Ending::kEndOfInput) return text;
    text += has_line_break_ ? line.text + "\n" : line.text;
  }
}

LineEditor& LineEditor::of(EditLine* editor) {
  void* self = nullptr;
  ::el_get(editor, EL_CLIENTDATA, &self);
  return *static_cast<LineEditor*>(self);
}

char* LineEditor::prompt_of(EditLine* editor) { return of(editor).prompt_.data(); }

bool LineEditor::is_command(std::string_view line) const {
  return std::find(commands_.begin(), commands_.end(), line) != commands_.end();
}

// Not every terminal marks its pastes. `burst` is a line break and all that came right behind it. If that is more text,
// the two belong to a paste, and only a break at its very end is the Enter key.
std::string LineEditor::with_paste_marked(const std::string& burst) const {
  const LineInfo* line = ::el_line(editor_.get());
  if (has_marked_paste_ || is_command({line->buffer, line->lastchar})) return burst;
  std::string_view paste(burst.begin(), std::find_if(burst.begin(), burst.end(), is_editing_key));
  const auto drop_final_break = [&paste] {
    paste.remove_suffix(paste.ends_with("\r\n") ? 2 : paste.ends_with('\r') || paste.ends_with('\n') ? 1 : 0);
  };
  drop_final_break();
  if (const size_t last_line = paste.find_last_of("\r\n") + 1; is_command(paste.substr(last_line))) {
    paste = paste.substr(0, last_line);
    drop_final_break();
  }
  if (paste.empty()) return burst;
  return TerminalGuard::kPasteStart + std::string(paste) + TerminalGuard::kPasteEnd + burst.substr(paste.size());
}

std::optional<char32_t> LineEditor::next_character() {
  for (std::string bytes;;) {
    const std::optional<char> byte = keyboard_->next_byte();
    if (!byte) return std::nullopt;
    bytes += *byte;
    if (bytes == "\r" || bytes == "\n") bytes = with_paste_marked(bytes.append(keyboard_->take_until_pause()));
    const Utf8Character character = first_character(bytes);
    if (character.status == Utf8Character::Status::kIncomplete) continue;
    keyboard_->put_back(std::string_view(bytes).substr(bytes.starts_with("\r\n") ? 2 : character.size_bytes));
    return character.code;
  }
}

int LineEditor::read_key(EditLine* editor, wchar_t* key) {
  LineEditor& self = of(editor);
  const std::optional<char32_t> code = self.next_character();
  if (!code) return 0;
  ::el_resize(editor);  // The window may have changed.
  const LineInfoW* line = ::el_wline(editor);
  const bool ends_text =
      self.is_document_ && *code == kCtrlD && line->cursor == line->lastchar && line->cursor != line->buffer;
  self.has_line_break_ = *code == '\r' || *code == '\n';
  *key = ends_text || self.has_line_break_ ? L'\n' : static_cast<wchar_t>(*code);
  return 1;
}

unsigned char LineEditor::insert_paste(EditLine* editor, int /*key*/) {
  LineEditor& self = of(editor);
  const std::string_view end = TerminalGuard::kPasteEnd;
  std::string bytes;
  for (char previous = 0; !bytes.ends_with(end);) {
    const std::optional<char> byte = self.keyboard_->next_byte();
    if (!byte) return CC_EOF;
    if (*byte != '\0' && (*byte != '\n' || previous != '\r')) bytes += *byte == '\r' ? '\n' : *byte;
    previous = *byte;
  }
  bytes.resize(bytes.size() - end.size());
  self.has_marked_paste_ = true;
  // libedit would drop the whole paste for one byte that is not UTF-8.
  Utf8Stream stream;
  std::string text = stream.push(bytes);
  text += stream.finish();
  return ::el_insertstr(editor, text.c_str()) == 0 ? CC_REFRESH : CC_ERROR;
}

unsigned char LineEditor::abandon_line(EditLine* editor, int /*key*/) {
  of(editor).abandoned_ = true;
  of(editor).write("^C\n");
  return CC_NEWLINE;
}

void LineEditor::write(const char* text) const {
  std::fputs(text, terminal_.screen());
  std::fflush(terminal_.screen());
}

std::string read_typed_text(std::string_view invitation) {
  LineEditor editor;
  console().note(invitation);
  return editor.read_to_end();
}

}  // namespace millrace
