// The vision tower's weights. They stay in their shards, and are read for each image.
#pragma once

#include <map>

#include "base/progress.h"
#include "storage/checkpoint/layout.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/inventory/published.h"

namespace millrace {

// The checkpoint is a language model alone, so nothing can be fetched to make it see.
class NoTower : public Error {
 public:
  using Error::Error;
};

// The installation lacks a file of the tower. The remedy is the command that fetches it.
class MissingTower : public Error {
 public:
  using Error::Error;
};

class TowerFiles {
 public:
  // Reads the configs and the shards' headers.
  explicit TowerFiles(const std::filesystem::path& model_root);

  const VisionConfig& config() const { return config_; }
  // It differs for other weights or settings.
  const std::string& identity() const { return identity_; }

  // The first call compares the shards with the Hub's digests, where those are known. Each tensor that is read from
  // then on must be what that call saw.
  void verify(const ByteProgress& progress);
  void read(const TensorSpec& tensor, std::span<std::byte> bytes) const;

 private:
  struct TowerShard {
    SafetensorsFile stored;
    std::optional<PublishedDigest> digest;
  };
  struct Place {
    size_t shard = 0;
    uint64_t offset = 0;
    uint64_t size_bytes = 0;
    std::vector<uint64_t> checksums;  // Of its pieces.
  };

  void find_tensors(const std::filesystem::path& model_root);
  void verify_shard(size_t shard, const std::function<void(uint64_t bytes)>& on_read);

  VisionConfig config_;
  std::string identity_;
  std::vector<TowerShard> shards_;
  std::map<std::string, Place> places_;
  bool is_verified_ = false;
};

}  // namespace millrace
