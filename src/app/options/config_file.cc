#include "app/options/config_file.h"

#include <algorithm>
#include <array>

#include "app/options/command_line.h"
#include "base/file.h"
#include "base/system.h"
#include "base/units.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxConfigBytes = kMiB;
// Characters of a value that CLI11 must not see, and what stands in for each meanwhile.
constexpr std::string_view kHiddenCharacters = "#\\\n\"";
constexpr std::string_view kStandIns = "\x01\x02\x03\x04";

// They destroy or confirm something, or name the file itself.
constexpr std::array<std::string_view, 7> kTypedOnly = {"--config",  "--delete", "--move", "--replace-drive",
                                                        "--restore", "--undo",   "--yes"};

// If one of the first is typed, the file's second are passed over, since they do not go together.
constexpr auto kRivals = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"--demo,--model-root", "--demo,--model,--model-root,--server"},
    {"--model", "--demo"},
    {"--machine", "--cache,--device,--gpu-memory,--memory"},
    {"--shared-memory", "--gpu-memory"},
    {"--restore", "--copies,--drive"},
    {"--events-jsonl,--json,--layer-profile,--logits-out,--router-trace,--special,--trace", "--server"},
    // There it would claim a drive that may be another's.
    {"remove", "--drive"},
});
constexpr std::array<const char*, 4> kChatOnly = {"--json-schema", "--reasoning-effort", "--system",
                                                  "--thinking-budget"};
constexpr auto kVariables = std::to_array<std::pair<const char*, const char*>>(
    {{"MILLRACE_ROOT", "--model-root"}, {"DELTAFIN_ROOT", "--model-root"}, {"MILLRACE_API_KEY", "--api-key"}});

char translated(char character, std::string_view from, std::string_view to) {
  const size_t index = from.find(character);
  return index == std::string_view::npos ? character : to[index];
}

// CLI11 before 2.4 ends a value at any "#", even within quotes, which would shorten a key in silence, and it knows no
// escapes. So every release gets entries of one line each, with no comments and with such characters hidden.
class PlainEntries {
 public:
  explicit PlainEntries(std::string_view text) : rest_(text) {
    while (!rest_.empty()) read_line();
    if (is_in_list_) fail("a list has no closing bracket");
  }

  const std::string& text() const { return text_; }

 private:
  char take() {
    const char character = rest_.empty() ? '\n' : rest_.front();
    rest_.remove_prefix(rest_.empty() ? 0 : 1);
    return character == '\r' && !rest_.starts_with('\n') ? '\n' : character;
  }

  void add_hidden(char character) { entry_ += translated(character, kHiddenCharacters, kStandIns); }

  [[noreturn]] void fail_open_text() const {
    fail("a text does not end on line {}, so give it one pair of quotes, and write \\n for a line break", line_);
  }

  void read_quoted(char quote) {
    entry_ += quote;
    for (char character = take(); character != quote; character = take()) {
      if (character == '\n') fail_open_text();
      if (character == '\\' && quote == '"') {
        const char escaped = take();
        if (std::string_view("nt\"\\").find(escaped) == std::string_view::npos)
          fail("line {} has an unknown escape, so double its backslash or use single quotes", line_);
        character = translated(escaped, "nt", "\n\t");
      }
      add_hidden(character);
    }
    if (rest_.starts_with(quote)) fail_open_text();
    entry_ += quote;
  }

  void read_line() {
    ++line_;
    for (char character = take(), previous = ' '; character != '\n'; previous = character, character = take()) {
      if (character == '\xc2' && rest_.starts_with('\xa0')) fail("line {} has a no-break space, so retype it", line_);
      const bool begins_value = last_ == '=' || (is_in_list_ && (last_ == '[' || last_ == ','));
      const bool may_begin_comment = std::string_view(" \t\"']").find(previous) != std::string_view::npos;
      if ((character == '#' && may_begin_comment) || (character == ';' && last_ == '\0')) {
        rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
      } else if (begins_value && (character == '"' || character == '\'')) {
        read_quoted(character);
        last_ = character;
      } else {
        if (is_in_list_ && character == ']' && last_ == ',') entry_.resize(entry_.rfind(','));
        is_in_list_ = is_in_list_ ? character != ']' : character == '[' && last_ == '=';
        if (character != '\r') add_hidden(character);
        if (!trimmed(std::string_view(&character, 1)).empty()) last_ = character;
      }
    }
    if (is_in_list_) return;
    const std::string_view entry = trimmed(entry_);
    if (!entry.empty() && entry.front() != '[' && entry.find('=') == std::string_view::npos)
      fail("line {} has no value, so write NAME = VALUE, or NAME = true for a flag", line_);
    text_ += std::exchange(entry_, {}) + "\n";
    last_ = '\0';
  }

  std::string_view rest_;
  size_t line_ = 0;
  bool is_in_list_ = false;
  std::string entry_;
  char last_ = '\0';  // Of the entry, blanks aside.
  std::string text_;
};

std::string option_name_of(const ConfigEntry& entry) {
  std::string name = lower_case(entry.name);
  std::ranges::replace(name, '_', '-');
  return name.starts_with("--") ? name : "--" + name;
}

void check_entry(const ConfigEntry& entry, const DeclaredOptions& declared) {
  const std::string section = lower_case(entry.section);
  const std::string name = option_name_of(entry);
  if (!section.empty() && !declared.contains(section)) fail("{} is no command", quote(entry.section));
  const auto takes_it = [&](const auto& command) {
    return (section.empty() || command.first == section) && command.second.contains(name);
  };
  if (std::ranges::none_of(declared, takes_it))
    fail("{} is no option of {}", quote(entry.name), section.empty() ? "any command" : section);
  if (std::ranges::count(kTypedOnly, name) > 0) fail("{} counts only on the command line", name);
}

std::vector<std::string> values_of(const ConfigEntry& entry, const DeclaredOption& option) {
  if (entry.values.size() > 1 && !option.repeats)
    fail("{} has several values, so give it once, and in quotes if it holds a blank or a comma", quote(entry.name));
  const bool is_path =
      option.value_name == "DIR" || option.value_name == "FILE" || option.value_name.starts_with("PATH");
  std::vector<std::string> values = entry.values;
  for (std::string& value : values) {
    for (char& character : value) character = translated(character, kStandIns, kHiddenCharacters);
    if (is_path) value = with_home_expanded(value);
  }
  return values;
}

bool is_overridden(const std::string& name, const std::set<std::string>& typed_names) {
  const auto is_typed = [&](std::string_view word) { return typed_names.contains(std::string(word)); };
  return is_typed(name) || std::ranges::any_of(kRivals, [&](const auto& rivals) {
           return std::ranges::any_of(split_list(rivals.first), is_typed) &&
                  std::ranges::count(split_list(rivals.second), name) > 0;
         });
}

}  // namespace

std::optional<std::filesystem::path> choose_config_file(const std::optional<std::string>& given) {
  if (const auto named = given ? given : environment_variable("MILLRACE_CONFIG")) return *named;
  std::optional<std::filesystem::path> usual = user_config_file();
  std::error_code unreachable;
  return usual && std::filesystem::exists(std::filesystem::symlink_status(*usual, unreachable)) ? usual : std::nullopt;
}

std::map<std::string, std::vector<std::string>> read_config_file(const std::filesystem::path& path,
                                                                 const DeclaredOptions& declared,
                                                                 const std::string& command,
                                                                 const std::set<std::string>& typed_names) {
  const std::string text = read_text_file(path, kMaxConfigBytes);
  std::map<std::string, std::vector<std::string>> shared;
  std::map<std::string, std::vector<std::string>> own;
  try {
    for (const ConfigEntry& entry : parse_config_text(PlainEntries(text).text())) {
      check_entry(entry, declared);
      const auto option = declared.at(command).find(option_name_of(entry));
      if (option == declared.at(command).end() || (!entry.section.empty() && lower_case(entry.section) != command))
        continue;
      const auto [values, is_new] = (entry.section.empty() ? shared : own).try_emplace(option->first);
      if (!is_new && !option->second.repeats) fail("{} is given twice", quote(entry.name));
      std::ranges::copy(values_of(entry, option->second), std::back_inserter(values->second));
    }
  } catch (const std::exception& mistake) {
    fail("in {}, {}", quote_path(path), mistake.what());
  }
  own.merge(shared);
  for (const auto& [variable, name] : kVariables) {
    if (environment_variable(variable)) own.erase(name);
  }
  for (const char* name : kChatOnly) {
    if (command == "run" && !typed_names.contains("--chat") && !own.contains("--chat")) own.erase(name);
  }
  std::erase_if(own, [&](const auto& option) { return is_overridden(option.first, typed_names); });
  return own;
}

}  // namespace millrace
