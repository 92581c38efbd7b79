// Completions for shells, and the command that prints them.

#include <algorithm>
#include <span>
#include <string>

#include "app/cli/commands.h"
#include "app/terminal/console.h"

namespace millrace {
namespace {

enum class ValueKind : uint8_t { kNone, kText, kFolder, kFile, kChoice };

struct Parameter {
  std::string name;
  std::string value_name;
  std::string help;
  bool repeats = false;

  bool is_positional() const { return !name.starts_with('-'); }

  ValueKind kind() const {
    if (value_name.empty()) return ValueKind::kNone;
    if (value_name == "DIR") return ValueKind::kFolder;
    if (value_name == "FILE" || value_name.starts_with("PATH")) return ValueKind::kFile;
    return value_name.find('|') == std::string::npos ? ValueKind::kText : ValueKind::kChoice;
  }

  std::string choices() const {
    std::string words = value_name;
    std::replace(words.begin(), words.end(), '|', ' ');
    return words;
  }
};

std::vector<Parameter> parameters_of(const CommandEntry& entry) {
  struct Recorder final : Options {
    void action(const std::string& name, const std::string& help, std::function<void()> /*act*/) override {
      option(name, "", help, {}, Count::kOptional);
    }
    void flag(const std::string& name, bool& /*value*/, const std::string& help) override {
      option(name, "", help, {}, Count::kOptional);
    }
    void option(const std::string& name, const std::string& value_name, const std::string& help, Handler /*handle*/,
                Count count) override {
      for (const std::string_view alias : split_list(name)) {
        parameters.push_back({std::string(alias), value_name, help, count == Count::kRepeated});
      }
    }
    std::vector<Parameter> parameters = {{"--help", "", "List the options"}};
  } recorder;
  entry.command->declare(recorder);
  declare_config_option(recorder);
  return std::move(recorder.parameters);
}

std::string with_backslashes(std::string_view text, std::string_view special) {
  std::string escaped;
  for (const char character : text) {
    if (special.find(character) != std::string_view::npos) escaped += '\\';
    escaped += character;
  }
  return escaped;
}

std::string zsh_word(std::string_view text) {
  std::string word = "'";
  for (const char character : text) word += character == '\'' ? "'\\''" : std::string(1, character);
  return word + "'";
}

std::string fish_word(std::string_view text) { return "'" + with_backslashes(text, "\\'") + "'"; }

// The arguments that make compgen offer this parameter's values.
std::string bash_values(const Parameter& parameter) {
  if (parameter.kind() == ValueKind::kFolder) return "-d";
  if (parameter.kind() == ValueKind::kFile) return "-f";
  return fmt::format("-W '{}'", parameter.kind() == ValueKind::kChoice ? parameter.choices() : "");
}

std::string zsh_specification(const Parameter& parameter) {
  std::string action = " ";
  if (parameter.kind() == ValueKind::kFolder) action = "_files -/";
  if (parameter.kind() == ValueKind::kFile) action = "_files";
  if (parameter.kind() == ValueKind::kChoice) action = "(" + parameter.choices() + ")";
  const std::string value = fmt::format(":{}:{}", with_backslashes(parameter.value_name, "\\:"), action);
  const std::string repeats = parameter.repeats ? "*" : "";
  if (parameter.is_positional()) return repeats + value;
  const std::string help = "[" + with_backslashes(parameter.help, "\\[]") + "]";
  return repeats + parameter.name + (parameter.kind() == ValueKind::kNone ? help : "=" + help + value);
}

std::string fish_arguments(const Parameter& parameter) {
  std::string arguments;
  if (!parameter.is_positional()) {
    const bool is_long = parameter.name.starts_with("--");
    arguments = is_long ? " -l " + parameter.name.substr(2) : " -s " + parameter.name.substr(1);
    if (parameter.kind() != ValueKind::kNone) arguments += parameter.kind() == ValueKind::kFile ? " -r" : " -x";
  }
  if (parameter.kind() == ValueKind::kFolder) arguments += " -a '(__fish_complete_directories (commandline -ct))'";
  if (parameter.kind() == ValueKind::kFile) arguments += " -F";
  if (parameter.kind() == ValueKind::kChoice) arguments += " -a " + fish_word(parameter.choices());
  return arguments + " -d " + fish_word(parameter.help);
}

// It keeps to Bash 3.2, and needs no bash-completion. Bash makes three words of "--name=value".
constexpr const char* kBashScript = R"(_millrace() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}} options values match
  if [[ $word == = ]]; then word=; elif [[ $before == = ]]; then before=${{COMP_WORDS[COMP_CWORD - 2]}}; fi
  values=(-W '')
  if ((COMP_CWORD == 1)); then
    options='--help --version' values=(-W '{commands}')
  else
    case ${{COMP_WORDS[1]}} in
{cases}    esac
  fi
  if [[ -n $options && ($word == -* || ${{values[*]}} == '-W ') ]]; then values=(-W "$options"); fi
  if [[ ${{values[0]}} != -W ]]; then word=${{word#[\"\']}} word=${{word//\\ / }}; compopt -o filenames 2>/dev/null; fi
  COMPREPLY=()
  while IFS= read -r match; do COMPREPLY+=("$match"); done < <(compgen "${{values[@]}}" -- "$word")
}}
complete -F _millrace millrace
)";

constexpr const char* kZshScript = R"(#compdef millrace

_millrace() {{
  local -a commands=({commands}
  )
  if ((CURRENT == 2)); then
    if [[ $PREFIX == -* ]]; then compadd -- --help --version; else _describe command commands; fi
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{cases}  esac
}}

if [[ $funcstack[1] == _millrace ]]; then _millrace "$@"; else compdef _millrace millrace; fi
)";

// Scripts that complete the commands and the options that they declare. A value named DIR completes as a folder, FILE
// or PATH as a file, and "a|b" as those words.
std::string bash_completions(std::span<const CommandEntry> commands) {
  std::string names;
  std::string cases;
  for (const CommandEntry& entry : commands) {
    names += entry.name + " ";
    std::string options;
    std::string branches;
    std::string positional;
    for (const Parameter& parameter : parameters_of(entry)) {
      if (parameter.is_positional()) {
        positional = fmt::format(" values=({})", bash_values(parameter));
        continue;
      }
      options += parameter.name + " ";
      if (parameter.kind() == ValueKind::kNone) continue;
      branches += fmt::format("          {}) values=({}) ;;\n", parameter.name, bash_values(parameter));
    }
    cases += fmt::format("      {})\n        case $before in\n{}          *) options='{}'{} ;;\n        esac ;;\n",
                         entry.name, branches, options, positional);
  }
  return fmt::format(kBashScript, fmt::arg("commands", names), fmt::arg("cases", cases));
}

std::string zsh_completions(std::span<const CommandEntry> commands) {
  std::string names;
  std::string cases;
  for (const CommandEntry& entry : commands) {
    names += "\n    " + zsh_word(entry.name + ":" + entry.summary);
    cases += fmt::format("    {}) _arguments", entry.name);
    for (const Parameter& parameter : parameters_of(entry)) {
      cases += " \\\n      " + zsh_word(zsh_specification(parameter));
    }
    cases += " ;;\n";
  }
  return fmt::format(kZshScript, fmt::arg("commands", names), fmt::arg("cases", cases));
}

std::string fish_completions(std::span<const CommandEntry> commands) {
  std::string script = R"(function __millrace_runs
    set -l words (commandline -opc)
    test "$words[2]" = "$argv[1]"
end
complete -c millrace -f
complete -c millrace -n __millrace_runs -l help -d 'List the commands'
complete -c millrace -n __millrace_runs -l version -d 'Print the version'
)";
  for (const CommandEntry& entry : commands) {
    script +=
        fmt::format("complete -c millrace -n __millrace_runs -a {} -d {}\n", entry.name, fish_word(entry.summary));
    for (const Parameter& parameter : parameters_of(entry)) {
      script += fmt::format("complete -c millrace -n '__millrace_runs {}'{}\n", entry.name, fish_arguments(parameter));
    }
  }
  return script;
}

class CompletionsCommand final : public Command {
 public:
  explicit CompletionsCommand(const std::span<const CommandEntry>& commands) : commands_(commands) {}

  void declare(Options& options) override {
    options.option(
        "SHELL", "bash|zsh|fish", "The shell to print a script for",
        [this](const std::string& shell) {
          if (shell == "bash") write_ = bash_completions;
          if (shell == "zsh") write_ = zsh_completions;
          if (shell == "fish") write_ = fish_completions;
          if (write_ == nullptr) fail("{} is not bash, zsh or fish", quote(shell));
        },
        Options::Count::kRequired);
  }

  int run() override {
    console().print(write_(commands_));
    return 0;
  }

 private:
  const std::span<const CommandEntry>& commands_;
  std::string (*write_)(std::span<const CommandEntry>) = nullptr;
};

}  // namespace

std::unique_ptr<Command> make_completions_command(const std::span<const CommandEntry>& commands) {
  return std::make_unique<CompletionsCommand>(commands);
}

}  // namespace millrace
