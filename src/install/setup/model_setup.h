// Installing K3 itself: as plain shards, into a Deltafin installation, or into a placement.
#pragma once

#include <map>

#include "install/setup/folder_setup.h"
#include "install/setup/placed_target.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/checkpoint/origin.h"
#include "storage/reading/kept_experts.h"

namespace millrace {

// Where a model's weights lie in the Hub's shards, known before any of them is downloaded.
struct RemoteLayout {
  ModelConfig config;
  Catalogue catalogue;
  // By file, the first bytes that had to be fetched to tell: config.json, and the shards' headers.
  std::map<std::string, std::string> fetched;
};

// Takes what it can from `root`. Fails if the repository is no K3, or if `root` holds another model.
RemoteLayout read_remote_layout(const std::filesystem::path& root, const Origin& origin, Repository& repository,
                                const SetupContext& context);

enum class SetupMode : uint8_t { kFull, kStream };

// Installs K3 itself: as plain shards, into a Deltafin installation, or into a placement.
class ModelSetup final : public FolderSetup {
 public:
  // Of `placing` it uses the model's folder, the drives and `measure_rate`. Without drives, a placement keeps its own.
  ModelSetup(PlaceRequest placing, const RepositoryChoice& choice, const SetupContext& context);

  void set_mode(SetupMode mode) { mode_ = mode; }
  void set_disk_cache(uint64_t size_bytes) { origin_.disk_cache_bytes = size_bytes; }
  const ModelConfig& config() const { return layout_.config; }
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
