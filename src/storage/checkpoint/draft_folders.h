#pragma once

#include <array>
#include <cstdint>
#include <filesystem>

namespace millrace {

enum class DraftModel : uint8_t { kDspark, kSmallQwen, kLargeQwen };

// Deltafin keeps DSpark in the same folder.
inline std::filesystem::path drafter_folder(const std::filesystem::path& model_root, DraftModel drafter) {
  constexpr std::array kFolders = {"k3-draft-dspark", "k3-draft-qwen3-0.6b", "k3-draft-qwen3-1.7b"};
  return model_root / kFolders.at(static_cast<size_t>(drafter));
}

}  // namespace millrace
