#include "app/cli/commands.h"
#include "app/cli/completions.h"
#include "app/cli/console.h"

namespace millrace {
namespace {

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
