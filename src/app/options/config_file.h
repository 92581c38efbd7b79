// Options that stand in a file.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace millrace {

struct DeclaredOption {
  std::string value_name;  // Empty for a flag.
  bool repeats = false;
};
// By command, and then by a name such as "--port".
using DeclaredOptions = std::map<std::string, std::map<std::string, DeclaredOption>>;

// `given` is the value of --config. Nothing if none is named and the usual one does not exist.
std::optional<std::filesystem::path> choose_config_file(const std::optional<std::string>& given);

// The values that the file has for a command's options, without those that `typed_names` override.
std::map<std::string, std::vector<std::string>> read_config_file(const std::filesystem::path& path,
                                                                 const DeclaredOptions& declared,
                                                                 const std::string& command,
                                                                 const std::set<std::string>& typed_names);

}  // namespace millrace
