#pragma once

#include "install/setup/placed_target.h"
#include "install/setup/remote_layout.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/reading/kept_experts.h"

namespace millrace {

enum class SetupMode : uint8_t { kFull, kStream };

// Installs K3 itself: as plain shards, into a Deltafin installation, or into a placement.
class ModelSetup final : public FolderSetup {
 public:
  // Of `placing` it uses the model's folder, the drives and `measure_rate`. Without drives, a placement keeps its own.
  ModelSetup(PlaceRequest placing, const RepositoryChoice& choice, const SetupContext& context);

  void set_mode(SetupMode mode) { mode_ = mode; }
  void set_disk_cache(uint64_t size_bytes) { origin_.disk_cache_bytes = size_bytes; }
  const Catalogue& catalogue() const { return layout_.catalogue; }
  // Empty unless the weights go to a placement.
  const std::vector<DriveRequest>& drives() const { return placing_.drives; }

  void download() override;

 private:
  Transfer make_transfer(const OriginFile& file) override;
  bool goes_to_drives(const Transfer& transfer) const override { return transfer.grid != nullptr && !drives().empty(); }
  bool must_be_scanned(const Transfer& transfer) const override;
  void record(const Transfer& transfer, const Scan& scan) override;

  std::optional<uint32_t> shard_named(const std::string& name) const;
  uint64_t wanted_end(uint32_t shard) const;
  void add_local_bytes(Transfer& transfer, bool is_placed);
  void drop_local_bytes(uint32_t shard, uint64_t end);
  void begin_placement();
  void keep_manifest_while_in_doubt();
  void put_kept_manifest_back();

  PlaceRequest placing_;
  SetupMode mode_ = SetupMode::kFull;
  RemoteLayout layout_;
  ExtentGrid grid_;
  std::map<std::string, DeltafinShard> inventory_;  // Empty unless it is a Deltafin installation.
  KeptExperts kept_;
  std::map<std::filesystem::path, uint64_t> short_files_;  // Data files and their sizes, when the manifest was kept.
  std::unique_ptr<OpenPlacement> placement_;               // Once there is a placement.
  Checksums checksums_;                                    // Until then.
};

}  // namespace millrace
