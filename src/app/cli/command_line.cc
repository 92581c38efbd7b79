#include "app/cli/command_line.h"

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdlib>
#include <set>
#include <sstream>

#include "app/cli/console.h"
#include "base/units.h"

namespace millrace {
namespace {

class ParserOptions final : public Options {
 public:
  ParserOptions(CLI::App& parser, std::set<std::string>& names_with_values)
      : parser_(parser), names_with_values_(names_with_values) {}

  void action(const std::string& name, const std::string& help, std::function<void()> act) override {
    parser_.add_flag_callback(name, std::move(act), help);
  }

  void flag(const std::string& name, bool& value, const std::string& help) override {
    parser_.add_flag(name, value, help);
  }

  void option(const std::string& name, const std::string& value_name, const std::string& help, Handler handle,
              Count count) override {
    if (name.starts_with("--")) names_with_values_.insert(name);
    // Taking the raw words keeps the parser from reading "[a,b]" as a list.
    const auto handle_all = [name, handle = std::move(handle)](const CLI::results_t& values) {
      try {
        for (const std::string& value : values) handle(value);
      } catch (const Error& error) {
        throw Error(name + ": " + error.what());
      }
      return true;
    };
    CLI::Option* added =
        parser_.add_option(name, handle_all, help)->type_name(value_name)->required(count == Count::kRequired);
    if (count != Count::kRepeated) return;
    added->take_all();
    if (added->get_positional()) added->expected(1, CLI::detail::expected_max_vector_size)->allow_extra_args();
  }

 private:
  CLI::App& parser_;
  std::set<std::string>& names_with_values_;
};

// Returns the words in reverse order, as CLI11 takes them. CLI11 would give "--system=" the next word for a value, so
// that spelling is split into a name and an empty value here.
std::vector<std::string> words_for_parser(int argc, char** argv, const std::set<std::string>& names_with_values) {
  std::vector<std::string> words;
  bool is_value = false;
  for (int index = 1; index < argc; ++index) {
    const std::string word = argv[index];
    if (!is_value && word.ends_with('=') && names_with_values.contains(word.substr(0, word.size() - 1))) {
      words.push_back(word.substr(0, word.size() - 1));
      words.emplace_back();
    } else {
      words.push_back(word);
    }
    is_value = !is_value && names_with_values.contains(word);
  }
  return {words.rbegin(), words.rend()};
}

}  // namespace

std::string_view program_version() { return MILLRACE_VERSION; }

std::optional<double> parse_real_number(const std::string& text) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0' || !std::isfinite(value)) return std::nullopt;
  return value;
}

uint64_t Options::whole_within(const std::string& given, uint64_t least, uint64_t most) {
  const std::optional<uint64_t> value = parse_whole(given);
  if (!value || *value < least || *value > most)
    fail("{} is not a whole number from {} to {}", quote(given), least, most);
  return *value;
}

double Options::real_within(const std::string& given, double least, double most) {
  const std::optional<double> parsed = parse_real_number(given);
  if (!parsed || *parsed < least || *parsed > most) fail("{} is not a number from {} to {}", quote(given), least, most);
  return *parsed;
}

int run_command_line(int argc, char** argv, std::span<const CommandEntry> commands) {
  CLI::App parser("Runs the full Kimi K3 exactly, streaming its experts from SSDs.", "millrace");
  parser.set_version_flag("--version", "millrace " MILLRACE_VERSION);
  parser.require_subcommand(0, 1);
  std::set<std::string> names_with_values;
  for (const CommandEntry& entry : commands) {
    ParserOptions options(*parser.add_subcommand(entry.name, entry.summary), names_with_values);
    entry.command->declare(options);
  }
  try {
    parser.parse(words_for_parser(argc, argv, names_with_values));
    for (const CommandEntry& entry : commands) {
      if (parser.got_subcommand(entry.name)) entry.command->check();
    }
  } catch (const CLI::Success& request) {
    std::ostringstream answer;
    parser.exit(request, answer);
    console().print(answer.str());
    return 0;
  } catch (const std::runtime_error& mistake) {
    const auto chosen = parser.get_subcommands();
    console().error(
        fmt::format("{}; see millrace {}--help", mistake.what(), chosen.empty() ? "" : chosen[0]->get_name() + " "));
    return kExitUsage;
  }
  for (const CommandEntry& entry : commands) {
    if (parser.got_subcommand(entry.name)) return entry.command->run();
  }
  std::cerr << parser.help();
  return kExitUsage;
}

}  // namespace millrace
