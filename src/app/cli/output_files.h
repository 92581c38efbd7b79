#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace millrace {

// A file that an option names, if it was given. Earlier output stays in it until open().
class OutputFile {
 public:
  OutputFile() = default;
  // Fails if it cannot be written. A file that this creates is removed again unless it is opened.
  explicit OutputFile(std::filesystem::path path);

  std::optional<File> open() &&;

 private:
  struct Remover {
    void operator()(std::filesystem::path* path) const;
  };

  std::unique_ptr<std::filesystem::path, Remover> created_;
  std::optional<std::filesystem::path> earlier_output_;
  std::optional<File> file_;
};

// Claims the files that options name, refusing any that the command reads or writes under another name.
class OutputFiles {
 public:
  // Protects the model's files and standard input.
  explicit OutputFiles(const std::filesystem::path& model_root);

  // `role` names it in a refusal, as in "the prompt file".
  void protect(std::filesystem::path path, std::string role);
  OutputFile claim(std::string_view option, const std::optional<std::filesystem::path>& path);

 private:
  struct Protected {
    std::filesystem::path path;
    std::string role;
  };

  std::filesystem::path model_root_;
  std::vector<Protected> protected_;
};

}  // namespace millrace
