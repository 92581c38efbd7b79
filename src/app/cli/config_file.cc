#include "app/cli/config_file.h"

#include <algorithm>
#include <array>

#include "app/cli/command_line.h"
#include "base/file.h"
#include "base/system.h"
#include "base/units.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxConfigBytes = kMiB;
constexpr char kHiddenHash = '\x01';

// They destroy or confirm something, or name the file itself.
constexpr std::array<std::string_view, 7> kTypedOnly = {"--config",  "--delete", "--move", "--replace-drive",
                                                        "--restore", "--undo",   "--yes"};

// If the first is typed, the file's second is passed over, since the two do not go together.
constexpr auto kRivals = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"--demo", "--model"},
    {"--demo", "--model-root"},
    {"--demo", "--server"},
    {"--model", "--demo"},
    {"--model-root", "--demo"},
    {"--model-root", "--model"},
    {"--model-root", "--server"},
    {"--machine", "--cache"},
    {"--machine", "--device"},
    {"--machine", "--gpu-memory"},
    {"--machine", "--memory"},
    {"--shared-memory", "--gpu-memory"},
});

// CLI11 before 2.4 ends a value at any "#", even within quotes, which would shorten a key in silence. So it gets the
// text without comments, and with the other hashes hidden.
std::string without_hashes(std::string_view text) {
  std::string kept;
  char open_quote = 0;
  bool is_comment = false;
  for (const char character : text) {
    const bool begins_word = kept.empty() || std::string_view(" \t\n").find(kept.back()) != std::string_view::npos;
    if (character == '\n') {
      open_quote = 0;
      is_comment = false;
    } else if (character == open_quote) {
      open_quote = 0;
    } else if (open_quote == 0 && (character == '"' || character == '\'')) {
      open_quote = character;
    } else if (open_quote == 0 && character == '#' && begins_word) {
      is_comment = true;
    }
    if (!is_comment) kept += character == '#' ? kHiddenHash : character;
  }
  return kept;
}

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
    std::ranges::replace(value, kHiddenHash, '#');
    if (is_path) value = with_home_expanded(value);
  }
  return values;
}

bool is_overridden(const std::string& name, const std::set<std::string>& typed_names) {
  return typed_names.contains(name) || std::ranges::any_of(kRivals, [&](const auto& rivals) {
           return rivals.second == name && typed_names.contains(std::string(rivals.first));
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
    for (const ConfigEntry& entry : parse_config_text(without_hashes(text))) {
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
  std::erase_if(own, [&](const auto& option) { return is_overridden(option.first, typed_names); });
  return own;
}

}  // namespace millrace
