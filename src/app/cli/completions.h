#pragma once

#include <span>
#include <string>

#include "app/cli/command_line.h"

namespace millrace {

// Scripts that complete the commands and the options that they declare. A value named DIR completes as a folder, FILE
// or PATH as a file, and "a|b" as those words.
std::string bash_completions(std::span<const CommandEntry> commands);
std::string zsh_completions(std::span<const CommandEntry> commands);
std::string fish_completions(std::span<const CommandEntry> commands);

}  // namespace millrace
