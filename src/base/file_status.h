// What a file system says of a file without reading it. Each follows links, and gives 0 for a file that is not there.
#pragma once

#include <cstdint>
#include <filesystem>

namespace millrace {

// Changes whenever the file is written or replaced, even by a program that puts its time back.
uint64_t file_stamp(const std::filesystem::path& path);

// Of its size and its time of writing alone.
uint64_t writing_stamp(const std::filesystem::path& path);

// When it was last written, renamed or copied here, and when it was last written.
uint64_t changed_nanoseconds(const std::filesystem::path& path);
uint64_t written_nanoseconds(const std::filesystem::path& path);

// It stays when a folder is renamed, and differs in a copy.
uint64_t inode_of(const std::filesystem::path& path);

// Absolute and without links, as far as it exists.
std::filesystem::path real_path(const std::filesystem::path& path);

}  // namespace millrace
