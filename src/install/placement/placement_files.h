#pragma once

#include <functional>
#include <set>

#include "base/disk_access.h"
#include "storage/formats/scale_codec.h"
#include "storage/inventory/inventory.h"

namespace millrace {

// An inventory while a command changes the placement. All its changes to the manifest and the drives' folders go
// through here, and reach only what is this installation's own.
class PlacementFiles : public Inventory {
 public:
  // Opens the placement of `root`, or describes an empty one. It changes nothing there or on the drives.
  PlacementFiles(const std::filesystem::path& model_root, const InventoryOptions& options, DiskAccess& used_disk,
                 Notice on_notice);

  void add_drive(PlacedDrive placed);
  // For a drive that is present and is to be written to. Fails if it is another copy's.
  void claim_drive(size_t drive);
  void forget_drive(size_t drive);

  // Fails if some byte is neither on a drive that is present nor in a shard, unless it is yet to be downloaded.
  void check_nothing_is_lost() const;
  bool has_lost_extents() const;
  // Drops what is lost from the manifest, so that those bytes count as not yet downloaded.
  void forget_what_is_lost(const Origin& source_record);

  struct GoodCopy {
    std::span<std::byte> bytes;  // As in the shard, and at the same place in the buffer's first page.
    uint64_t checksum = 0;
    bool is_checked_source = false;  // Read from the shard, and equal to a checksum that was known before.
  };
  // From the first home that is right, or else from the shard. Thread-safe.
  GoodCopy read_good_copy(size_t extent, const HostMemory& buffer) const;

  ScaleRun scales_of(size_t extent) const;

  // Commits, and then gives each drive that stays its folder, its label and its spares. Returns those drives' data
  // files for writing.
  std::vector<std::optional<File>> begin_changes();
  // Makes the manifest durable in the model's folder, then refreshes the spares.
  void commit();
  // Writes whatever of the owner records and the spares is missing or old. For a spare, a failure is only a notice.
  void refresh_records();
  // Deletes what the placement has on a drive, if that is its own. A failure is only a notice.
  void erase_drive(size_t drive);
  // Deletes the manifest and the owner records.
  void erase_records();

  DiskAccess& disk;
  Notice notice;                        // Never empty.
  bool has_unrecorded_changes = false;  // A drive was found at a new path.

 private:
  bool stays(size_t drive) const { return manifest.drives[drive].bytes_per_second > 0; }
  std::string owner_record(const std::filesystem::path& folder) const;
  void write_owner(const std::filesystem::path& folder);
  void claim_drives();
  void claim_root();
  void remove_partial_records(const std::filesystem::path& folder, std::span<const std::string_view> names);
  void for_each_spare_folder(const std::function<void(const std::filesystem::path& folder)>& write);
  void write_spare_manifests(std::string content);

  std::set<uint64_t> drives_without_spare_;
};

uint64_t new_random_id();

}  // namespace millrace
