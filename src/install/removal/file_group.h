// Millrace's files in one place. They are known by their names, and never by the folder that they lie in.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace millrace {

struct FileGroup {
  // These pass over what is absent. They take a link for a file, and never follow one.

  // With what an unfinished write has left of it.
  void add_file(const std::filesystem::path& path);
  // One of the folders that Millrace makes in a model's, such as that of the packs.
  void add_own_folder(const std::filesystem::path& path);

  std::string content;  // For the user.
  std::filesystem::path folder;
  // Both in the order of their deletion. A folder goes only if it is then empty.
  std::vector<std::filesystem::path> files;
  std::vector<std::filesystem::path> folders;
  size_t naming_files = 0;  // The last few on a drive, which tell whose it is.
  uint64_t size_bytes = 0;  // That deleting them frees.
};

bool is_real_folder(const std::filesystem::path& path);

}  // namespace millrace
