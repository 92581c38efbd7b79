#include "app/options/command_line.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdlib>
#include <set>
#include <sstream>

#include "app/options/config_file.h"
#include "app/terminal/console.h"
#include "base/units.h"

namespace millrace {
namespace {

class ParserOptions final : public Options {
 public:
  ParserOptions(CLI::App& parser, std::map<std::string, DeclaredOption>& declared)
      : parser_(parser), declared_(declared) {}

  void action(const std::string& name, const std::string& help, std::function<void()> act) override {
    declare(name, {});
    parser_.add_flag_callback(name, std::move(act), help);
  }

  void flag(const std::string& name, bool& value, const std::string& help) override {
    declare(name, {});
    parser_.add_flag(name, value, help);
  }

  void option(const std::string& name, const std::string& value_name, const std::string& help, Handler handle,
              Count count) override {
    declare(name, {value_name, count == Count::kRepeated});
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
  void declare(const std::string& names, const DeclaredOption& option) {
    for (const std::string_view name : split_list(names)) declared_[std::string(name)] = option;
  }

  CLI::App& parser_;
  std::map<std::string, DeclaredOption>& declared_;
};

// The words of a command line, and those that the configuration file adds.
class Words {
 public:
  Words(std::span<char*> arguments, const DeclaredOptions& declared) : declared_(declared) {
    for (size_t index = 0; index < arguments.size(); ++index) {
      const std::string word = arguments[index];
      const std::string name = word.substr(0, word.find('='));
      typed_names_.insert(name);
      if (!takes_value(name) || (name == word && index + 1 == arguments.size())) {
        words_.push_back(word);
        continue;
      }
      const std::string value = name == word ? arguments[++index] : word.substr(name.size() + 1);
      if (name == "--config") config_name_ = value;
      add(words_, name, value);
    }
  }

  void add_config_file() {
    if (!has_command() || typed_names_.contains("--help") || typed_names_.contains("-h")) return;
    const std::optional<std::filesystem::path> path = choose_config_file(config_name_);
    if (!path) return;
    std::vector<std::string> added;
    for (const auto& [name, values] : read_config_file(*path, declared_, words_.front(), typed_names_)) {
      // It is the usual folder, beside which --model finds another model's.
      if (name == "--model-root" && !values.empty()) ::setenv("MILLRACE_ROOT", values.front().c_str(), 1);
      if (name == "--model-root" && typed_names_.contains("--model")) continue;
      for (const std::string& value : values) add(added, name, value);
      sources_[name] = quote_path(*path);
    }
    words_.insert(words_.begin() + 1, added.begin(), added.end());
  }

  // CLI11 takes them so.
  std::vector<std::string> reversed() const { return {words_.rbegin(), words_.rend()}; }

  // Says so if the mistake is about an option that the user has not typed.
  std::string with_source(const std::string& mistake) const {
    for (const auto& [name, source] : sources_) {
      if (mistake.find(name) != std::string::npos) return fmt::format("{} ({} is set in {})", mistake, name, source);
    }
    return mistake;
  }

 private:
  bool has_command() const { return !words_.empty() && declared_.contains(words_.front()); }

  bool takes_value(const std::string& name) const {
    if (!has_command() || !name.starts_with("--")) return false;
    const auto option = declared_.at(words_.front()).find(name);
    return option != declared_.at(words_.front()).end() && !option->second.value_name.empty();
  }

  // CLI11 would give "--system=" the next word for a value.
  void add(std::vector<std::string>& words, const std::string& name, const std::string& value) const {
    if (takes_value(name)) {
      words.insert(words.end(), {name, value});
    } else {
      words.push_back(name + "=" + value);
    }
  }

  const DeclaredOptions& declared_;
  std::vector<std::string> words_;
  std::set<std::string> typed_names_;
  std::optional<std::string> config_name_;
  std::map<std::string, std::string> sources_;
};

}  // namespace

std::string_view program_version() { return MILLRACE_VERSION; }

void declare_config_option(Options& options) {
  options.option("--config", "FILE",
                 "A file of further options (default: MILLRACE_CONFIG, then ~/.config/millrace/config.toml)",
                 [](const std::string& /*path*/) {});
}

std::vector<ConfigEntry> parse_config_text(const std::string& text) {
  std::istringstream input(text);
  std::vector<ConfigEntry> entries;
  for (const CLI::ConfigItem& item : CLI::ConfigTOML().from_config(input)) {
    // These two mark the ends of a section.
    if (item.name == "++" || item.name == "--") continue;
    entries.push_back({fmt::to_string(fmt::join(item.parents, ".")), item.name, item.inputs});
  }
  return entries;
}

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
  DeclaredOptions declared;
  for (const CommandEntry& entry : commands) {
    ParserOptions options(*parser.add_subcommand(entry.name, entry.summary), declared[entry.name]);
    entry.command->declare(options);
    declare_config_option(options);
  }
  Words words(std::span(argv, static_cast<size_t>(argc)).subspan(std::min(argc, 1)), declared);
  try {
    words.add_config_file();
    parser.parse(words.reversed());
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
    console().error(fmt::format("{}; see millrace {}--help", words.with_source(mistake.what()),
                                chosen.empty() ? "" : chosen[0]->get_name() + " "));
    return kExitUsage;
  }
  for (const CommandEntry& entry : commands) {
    if (parser.got_subcommand(entry.name)) return entry.command->run();
  }
  std::cerr << parser.help();
  return kExitUsage;
}

}  // namespace millrace
