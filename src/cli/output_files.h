#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace millrace {

// Creates the files that options name, refusing any that the command reads or writes under another name.
class OutputFiles {
 public:
  // Protects the model's files and standard input.
  explicit OutputFiles(const std::filesystem::path& model_root);

  // `role` names it in a refusal, as in "the prompt file".
  void protect(std::filesystem::path path, std::string role);
  // Nothing without a path.
  std::optional<File> create(std::string_view option, const std::optional<std::filesystem::path>& path);

 private:
  struct Protected {
    std::filesystem::path path;
    std::string role;
  };

  std::vector<Protected> protected_;
};

}  // namespace millrace
