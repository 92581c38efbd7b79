// What is installed in a model's folder and on its drives. Every command that reads, writes or deletes weights starts
// from this one account, so that they cannot disagree about what exists and whose it is.
#pragma once

#include <optional>
#include <span>

#include "base/progress.h"
#include "storage/checkpoint/origin.h"
#include "storage/checkpoint/shard_folder.h"
#include "storage/formats/extents.h"
#include "storage/formats/manifest.h"
#include "storage/inventory/drive_search.h"

namespace millrace {

struct InventoryOptions {
  std::span<const std::filesystem::path> given_drives;
  // Whether a shard that was touched since it was placed is read, once, to see if it now holds other weights.
  bool compares_shards = true;
  ByteProgress progress;
  const ModelConfig* config = nullptr;  // In place of the folder's, which set-up is about to replace.
};

struct Inventory {
  struct Drive {
    std::optional<FoundDrive> found_at;   // Nothing if it is missing. The manifest has this path too.
    std::filesystem::path recorded_path;  // As the manifest had it.
    bool was_labelled = true;             // If not, it never had any data.
    std::optional<File> data;             // For reading.
    uint64_t lost_bytes = 0;              // Past the end of its data file. The manifest no longer lists them.

    bool is_present() const { return found_at.has_value(); }
    bool is_own() const { return found_at && found_at->ownership == Ownership::kOwn; }
    bool is_shared() const { return found_at && found_at->ownership == Ownership::kShared; }
  };

  struct Source {
    std::optional<File> file;
    std::string fault;                         // Of a shard that is there but cannot be used.
    bool is_foreign = false;                   // It is a sound file all the same, of another checkpoint.
    std::vector<std::filesystem::path> paths;  // The files that hold it: several in a Deltafin installation.

    uint64_t stamp() const;
    uint64_t bytes_freed_by_removing() const;
  };

  std::filesystem::path root;
  ShardFolder shards;
  ModelConfig config;
  Manifest manifest;  // Shards in place are a placement with no drives.
  bool is_placed = false;
  bool has_stale_placement = false;                // The shards' other weights have superseded it.
  std::string table_fault;                         // As in LoadedTable.
  std::optional<Origin> origin;                    // Nothing if it is damaged.
  std::vector<Drive> drives;                       // One for each of the manifest's.
  std::vector<Source> sources;                     // One for each shard; empty for one without weights.
  std::vector<std::pair<size_t, size_t>> cut_off;  // Each extent that a short data file has lost, and that drive.
  std::vector<uint64_t> vouched_stamps;            // For each shard, its stamp if it holds no other weights, or 0.
  std::filesystem::path outdated_folder;           // Of a drive that another copy has rearranged, if there is one.
  std::vector<std::string> damaged_shards;         // What comparing them has found, as notices.

  std::filesystem::path folder_of(size_t drive) const;
  std::filesystem::path shard_path(size_t shard) const { return root / manifest.catalogue.shards[shard].file_name; }
  bool has_weights(size_t shard) const { return manifest.grid.extents_of_shard(shard).size() > 0; }
  // Whether setup has fetched only parts of this shard.
  bool is_unfinished_download(size_t shard) const;

  // The drives from which an extent can be read now.
  DriveSet readable_homes(size_t extent) const;
  // Whether the shard has all of the weight that this extent belongs to.
  bool is_in_source(size_t extent) const;
  // False for what is lost, or what a partial installation has yet to download.
  bool has_copy(size_t extent) const { return readable_homes(extent) != 0 || is_in_source(extent); }

  // An extent's bytes from the first home that is right, as in the shard and at the same place in the buffer's first
  // page. Empty if none is. Thread-safe.
  std::span<std::byte> read_from_homes(size_t extent, const HostMemory& buffer) const;

  // "the drive '/mnt/a' is missing", or nothing if all of its data are there.
  std::string describe_loss(size_t drive) const;
  // For an extent of which there is no copy.
  [[noreturn]] void fail_lost(size_t extent) const;
  // For a stale placement: what to delete, which is only what is this folder's own.
  std::string stale_remedy() const;
  [[noreturn]] void fail_stale() const;
  // The command that fetches what is lost, onto the drives that are there.
  std::string refetch_command() const;
  // Fails if another copy of the installation uses one of the drives.
  void check_no_drive_is_shared() const;
  // Fails also if another copy might use one. Only a command that is given the drives takes them over.
  void check_drives_are_own() const;
};

// It writes nothing but its verdict on a shard, in the state folder.
Inventory take_inventory(const std::filesystem::path& root, const InventoryOptions& options = {});

bool has_whole_checkpoint(const std::filesystem::path& root, const ModelConfig& config);

// "millrace index --model-root /models/k3", to be pasted into a shell.
std::string command_for(std::string_view name, const std::filesystem::path& root);

}  // namespace millrace
