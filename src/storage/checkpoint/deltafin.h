#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "storage/checkpoint/catalogue.h"
#include "storage/checkpoint/loose_shard.h"

// Deltafin keeps each trunk tensor and each expert in a file of its own, and an inventory of the Hub's shards.
namespace millrace {

bool is_deltafin_root(const std::filesystem::path& root);

// A shard as it would be with all of its files there.
struct DeltafinShard {
  uint64_t size_bytes = 0;
  // Made anew from the inventory. It has the length and the meaning of the Hub's, but perhaps not its bytes.
  std::string header;
  std::vector<LooseShard::Piece> pieces;  // In ascending order.
};

// By the shards' names.
std::map<std::string, DeltafinShard> read_deltafin_inventory(const std::filesystem::path& root);

// Whether its file is there, with the right size.
bool is_on_disk(const LooseShard::Piece& piece);

// For each shard of the catalogue, the experts that a folder of L1-E0.bin files has. That is `folder` or its
// k3-experts.
std::vector<std::vector<LooseShard::Piece>> find_loose_experts(const std::filesystem::path& folder,
                                                               const Catalogue& catalogue);

}  // namespace millrace
