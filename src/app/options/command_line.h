// Declaring commands and their options, and parsing a command line.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"

namespace millrace {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitInterrupted = 130;

std::optional<double> parse_real_number(const std::string& text);

// Where a command declares its options. It keeps the parser's library, which is slow to compile, in one file.
class Options {
 public:
  using Handler = std::function<void(const std::string& value)>;
  enum class Count : uint8_t { kOptional, kRequired, kRepeated };

  virtual ~Options() = default;

  // A flag that calls `act`, after the options that were declared before it have been handled.
  virtual void action(const std::string& name, const std::string& help, std::function<void()> act) = 0;
  virtual void flag(const std::string& name, bool& value, const std::string& help) = 0;
  // A name without dashes is positional. An Error from `handle` is reported as a mistake in that option.
  virtual void option(const std::string& name, const std::string& value_name, const std::string& help, Handler handle,
                      Count count = Count::kOptional) = 0;

  // For strings, paths and optional ones.
  template <typename Text>
  void text(const std::string& name, const std::string& value_name, Text& value, const std::string& help,
            Count count = Count::kOptional) {
    option(
        name, value_name, help, [&value](const std::string& given) { value = given; }, count);
  }

  template <typename Whole>
  void whole(const std::string& name, Whole& value, uint64_t least, uint64_t most, const std::string& help,
             Count count = Count::kOptional) {
    option(
        name, "N", help, [&value, least, most](const std::string& given) { value = whole_within(given, least, most); },
        count);
  }

  template <typename Real>
  void real(const std::string& name, Real& value, double least, double most, const std::string& help) {
    option(name, "X", help,
           [&value, least, most](const std::string& given) { value = real_within(given, least, most); });
  }

 private:
  static double real_within(const std::string& given, double least, double most);
  static uint64_t whole_within(const std::string& given, uint64_t least, uint64_t most);
};

std::string_view program_version();

// Every command has it.
void declare_config_option(Options& options);

struct ConfigEntry {
  std::string section;  // Empty before the first.
  std::string name;
  std::vector<std::string> values;
};
// TOML or INI, as that library reads them.
std::vector<ConfigEntry> parse_config_text(const std::string& text);

class Command {
 public:
  virtual ~Command() = default;
  virtual void declare(Options& options) = 0;
  // Throws an Error for options that do not go together.
  virtual void check() const {}
  // Returns the exit status.
  virtual int run() = 0;
};

struct CommandEntry {
  std::string name;
  std::string summary;
  std::unique_ptr<Command> command;
};

// Runs the command that the arguments name. A mistake in them is reported here; the command's own errors pass through.
int run_command_line(int argc, char** argv, std::span<const CommandEntry> commands);

}  // namespace millrace
