// Finding the files of a model folder, and its drafters' folders.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "base/file.h"

namespace millrace {

// Fails unless `root` is a folder with a config.json.
void check_model_root(const std::filesystem::path& root);

// Where config.json and the tokenizer lie: `root` itself, or the k3-meta of a Deltafin installation.
std::filesystem::path metadata_folder(const std::filesystem::path& root);

// As File::open, but explains a link to nowhere and a Git LFS pointer.
File open_model_file(const std::filesystem::path& path);

// "model-00001-of-000096.safetensors". Numbers count from 1.
std::string shard_file_name(size_t number, size_t count);

struct ShardFiles {
  std::vector<std::string> present;  // Sorted, and never empty.
  std::vector<std::string> absent;   // What the names' count promises besides.
};

// Finds the shards among these names, which are sorted. The index would add nothing: the headers say what each holds.
ShardFiles find_shard_files(const std::filesystem::path& root, const std::vector<std::string>& names);

bool is_shard_name(std::string_view name);
// Whether it names something in a folder, and nothing outside it.
bool is_plain_name(std::string_view name);

enum class DraftModel : uint8_t { kDspark, kSmallQwen, kLargeQwen };

// Deltafin keeps DSpark in the same folder.
inline constexpr std::array<std::string_view, 3> kDrafterFolders = {"k3-draft-dspark", "k3-draft-qwen3-0.6b",
                                                                    "k3-draft-qwen3-1.7b"};

inline std::filesystem::path drafter_folder(const std::filesystem::path& model_root, DraftModel drafter) {
  return model_root / kDrafterFolders.at(static_cast<size_t>(drafter));
}
inline bool is_drafter_folder(const std::filesystem::path& folder) {
  return std::ranges::count(kDrafterFolders, folder.filename().native()) > 0;
}

}  // namespace millrace
