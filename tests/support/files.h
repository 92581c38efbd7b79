#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <optional>
#include <string>

#include "base/error.h"

namespace millrace {

// A file or folder under tests/data/golden.
std::filesystem::path golden_path(std::string_view name);

std::filesystem::path demo_path();

// The folder in MILLRACE_K3_FILES, with the released config, tokenizer and index. Tests that need it skip without it.
std::optional<std::filesystem::path> released_files();

// How many seeds a fault test tries: MILLRACE_FAULT_SEEDS, or else `usual`.
size_t fault_seeds(size_t usual);

std::string read_bytes(const std::filesystem::path& path);
void write_bytes(const std::filesystem::path& path, std::string_view bytes);

// A new, empty folder that goes away with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

// The message of the Error that `action` throws, or "no error".
template <typename Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

}  // namespace millrace
