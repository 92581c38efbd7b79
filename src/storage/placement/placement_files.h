#pragma once

#include <optional>
#include <set>

#include "base/disk_access.h"
#include "storage/placement/manifest.h"
#include "storage/scale_codec.h"

namespace millrace {

// A placement while `place` works on it: the manifest, and the files from which its bytes can be read.
class PlacementFiles {
 public:
  struct Drive {
    bool is_present = false;   // At the manifest's path for it.
    std::optional<File> data;  // For reading.
  };
  struct Source {
    std::optional<File> file;
    std::string fault;                         // Of a shard that is there but cannot be used.
    std::vector<std::filesystem::path> paths;  // The files that hold it: several in a Deltafin installation.

    uint64_t bytes_freed_by_removing() const;
  };

  // Opens the placement of `root`, or describes an empty one. It looks for drives at `first_choices` first, and
  // changes nothing on disk.
  PlacementFiles(const std::filesystem::path& model_root, std::span<const std::filesystem::path> first_choices,
                 DiskAccess& used_disk, Notice on_notice);

  std::filesystem::path folder_of(size_t drive) const;
  std::filesystem::path shard_path(size_t shard) const { return root / manifest.catalogue.shards[shard].file_name; }

  void add_drive(PlacedDrive placed, bool is_present);
  void forget_drive(size_t drive);

  // Whether the shard has all of the weight that this extent belongs to.
  bool is_in_source(size_t extent) const;
  // False for what a partial installation has yet to download.
  bool has_copy(size_t extent) const { return manifest.homes_of(extent) != 0 || is_in_source(extent); }
  // Fails if some byte is neither on a drive that is present nor in a shard, unless it is yet to be downloaded.
  void check_nothing_is_lost() const;
  // What a short data file lacks looks like that too, but only set-up can bring it back.
  void check_no_only_copy_is_cut_off() const;

  struct GoodCopy {
    std::span<std::byte> bytes;  // As in the shard, and at the same place in the buffer's first page.
    uint64_t checksum = 0;
    bool is_checked_source = false;  // Read from the shard, and equal to a checksum that was known before.
  };
  // From the first home that is right, or else from the shard. Thread-safe.
  GoodCopy read_good_copy(size_t extent, const HostMemory& buffer) const;
  ScaleRun scales_of(size_t extent) const;

  // Gives a drive that stays its folder and label if it lacks them, and returns its data file for writing.
  File open_for_writing(size_t drive);
  // Makes the manifest durable in the model's folder, then refreshes the spares.
  void commit();
  // Gives each drive that stays a copy of the manifest, unless it has this one. A failure is only a notice.
  void write_spare_manifests();
  // The same for the config and the tokenizer, so that a drive's folder can stand in for the model's.
  void write_spare_model_files();
  // Deletes what the placement has on a drive. A failure is only a notice.
  void erase_drive(size_t drive);

  std::filesystem::path root;
  ShardFolder shards;
  DiskAccess& disk;
  Notice notice;  // Never empty.
  ModelConfig config;
  Manifest manifest;
  bool has_unrecorded_changes = false;  // A drive was found at a new path.
  std::vector<Drive> drives;            // One for each of the manifest's.
  std::vector<Source> sources;          // One for each shard; empty for one without weights.

 private:
  void open_data_file(size_t drive);
  void open_sources();
  void for_each_spare_folder(const std::function<void(const std::filesystem::path& folder)>& write);
  void write_spares(std::string content);

  std::vector<size_t> cut_off_extents_;
  std::set<uint64_t> drives_without_spare_;
};

uint64_t new_random_id();

}  // namespace millrace
