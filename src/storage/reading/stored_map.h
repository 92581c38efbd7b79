#pragma once

#include <map>

#include "storage/formats/locks.h"
#include "storage/inventory/learned_checksums.h"
#include "storage/inventory/mirrors.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// The homes that an inventory and its mirrors give each extent. It gives none to what a partial installation lacks.
class StoredMap final : public WeightMap {
 public:
  // `lock` was taken before the inventory.
  StoredMap(std::unique_ptr<ReaderLock> lock, Inventory inventory, std::span<const Mirror> mirrors);

  // Has the reads of shards without checksums checked all the same. Null if there are none.
  LearnedChecksums* learn_checksums(const Notice& notice, const ByteProgress& progress);

  const Inventory& inventory() const { return *inventory_; }
  const std::vector<PackFolder>& pack_folders() const { return pack_folders_; }

  const std::vector<DriveInfo>& drives() const override { return drives_; }
  std::vector<Extent> extents_of(const ShardRange& range) const override;
  void fail_read(const ShardRange& range, const std::string& failure) const override;

  // Returns whether some experts are yet to be downloaded.
  bool check_every_weight_has_a_home() const;

 private:
  std::optional<size_t> first_without_home(IndexRange extents, DriveSet among) const;
  bool may_read_mirror(size_t extent, const ShardSegment& segment) const;
  Home on_drive(uint32_t drive, std::shared_ptr<const File> file);
  void add_pack_folder(const std::filesystem::path& parent, uint32_t drive, double bytes_per_second);
  void add_data_file(size_t drive, const File& file);
  void add_source(size_t shard, const File& file);
  void add_mirror(const Mirror& mirror);

  std::vector<std::unique_ptr<ReaderLock>> locks_;
  std::shared_ptr<const Inventory> inventory_;
  const Manifest& manifest_;
  std::shared_ptr<LearnedChecksums> learned_;
  std::shared_ptr<ReadWitness> hole_guard_;
  std::vector<DriveInfo> drives_;
  DriveSet shared_drives_ = 0;  // Of the placed ones. Their owner may have used their pages again.

  // These homes stand for whole files.
  std::vector<Home> data_files_;            // [placed drive]
  std::vector<Home> sources_;               // [shard]
  std::vector<std::vector<Home>> mirrors_;  // [shard]
  std::vector<PackFolder> pack_folders_;
  std::map<uint64_t, uint32_t> source_drives_;  // By device.
};

}  // namespace millrace
