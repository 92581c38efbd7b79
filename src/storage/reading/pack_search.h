#pragma once

#include <optional>

#include "storage/reading/originals.h"

namespace millrace {

// A pack with all its parts, for a model of these shapes.
struct Pack {
  struct Copy {
    size_t folder = 0;  // Index into StoredModel::pack_folders.
    std::shared_ptr<const File> file;
  };

  PackIndex index;
  std::vector<std::vector<Copy>> parts;  // Each has one copy at least.
  bool must_be_compared = false;         // Only reading the originals can tell whether it is stale.

  const std::filesystem::path& path() const { return parts.front().front().file->path(); }
};

struct PackFinding {
  std::optional<Pack> pack;
  std::string fault;  // Why files that exist give no pack, without a remedy.
};

// Reads indexes, and no blocks.
PackFinding find_pack(const PackSlot& slot, std::span<const PackFolder> folders, const Originals& originals);

// Reads the originals. Returns the fault if the pack is stale, or else nothing. `on_bytes` is told each step's size.
std::string compare_with_originals(const Pack& pack, Originals& originals,
                                   const std::function<void(uint64_t)>& on_bytes);

// The first fault, and how many more there are.
std::string summarize_faults(std::span<const std::string> faults);

}  // namespace millrace
