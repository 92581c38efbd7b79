// The options that say which model a command is for.
#pragma once

#include "app/options/command_line.h"
#include "storage/checkpoint/releases.h"

namespace millrace {

ModelFamily parse_model_family(std::string_view name);

// The folder of a command that is given no --model-root.
std::filesystem::path usual_model_root(std::optional<ModelFamily> named_family = std::nullopt);

// --model-root and --model.
void declare_model_root(Options& options, std::filesystem::path& model_root,
                        std::optional<ModelFamily>* named_family = nullptr);

}  // namespace millrace
