#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/disk_access.h"
#include "storage/checkpoint/catalogue.h"
#include "storage/checkpoint/origin.h"

namespace millrace {

inline constexpr std::string_view kKeptExpertsName = "millrace.experts";

struct ExpertId {
  uint32_t layer = 0;
  uint32_t expert = 0;

  auto operator<=>(const ExpertId&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 misreads it.
};

// The experts that were fetched one by one and lie on disk, a file for each. Thread-safe. Processes can share the
// folder: each file appears whole or not at all, and a read of one that another has evicted just fails.
class KeptExperts {
 public:
  // Without a limit it grows while its file system has room to spare. Opening writes nothing.
  KeptExperts(const std::filesystem::path& model_root, const Catalogue& catalogue, const Origin& origin,
              std::optional<uint64_t> limit_bytes = std::nullopt, DiskAccess& disk = system_disk());

  bool has(ExpertId id) const;
  std::vector<ExpertId> list() const;
  std::filesystem::path path_of(ExpertId id) const;
  // How many more it would take before it evicts.
  size_t room_in_experts() const;

  // False if the file is gone, damaged, or of other weights. It changes nothing.
  bool read(ExpertId id, std::span<std::byte> destination) const;
  // Makes it the last to be evicted.
  void mark_used(ExpertId id);
  // Evicts the longest unused as needed. It keeps nothing under a limit that holds no expert. A failed write is an
  // Error.
  void keep(ExpertId id, std::span<const std::byte> bytes);
  void remove(ExpertId id);
  void remove_folder_if_empty();

 private:
  // What the files may take in all. Needs the lock.
  uint64_t allowed_bytes() const;
  void make_room();

  DiskAccess& disk_;
  std::filesystem::path root_;
  std::optional<uint64_t> limit_bytes_;
  uint64_t file_bytes_ = 0;
  std::vector<uint64_t> layer_identities_;  // Of the shard with each layer's experts; 0 if unknown.

  mutable std::mutex mutex_;
  std::map<ExpertId, std::filesystem::file_time_type> last_uses_;
};

}  // namespace millrace
