// Shards whose bytes lie in many files, as in a Deltafin installation or an unfinished download.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/file.h"
#include "storage/checkpoint/catalogue.h"

namespace millrace {

// A shard whose bytes lie in other files, or only some of them do.
class LooseShard final : public ByteSource {
 public:
  // All of one file.
  struct Piece {
    uint64_t offset = 0;
    uint64_t size_bytes = 0;
    std::filesystem::path path;
    std::shared_ptr<const File> file;  // If null, each read opens the path: there can be 80,000 of them.

    uint64_t end() const { return offset + size_bytes; }
  };

  // `head` is the shard's first bytes, and may be empty. The pieces come after it and do not overlap. `name` is for
  // messages.
  LooseShard(std::filesystem::path name, uint64_t size_bytes, std::string head, std::vector<Piece> pieces);

  uint64_t size_bytes() const override { return size_bytes_; }
  bool holds(uint64_t offset, uint64_t size_bytes) const override { return held_end(offset) >= offset + size_bytes; }
  void read(uint64_t offset, std::span<std::byte> destination) const override;
  std::optional<FilePlace> place_of(uint64_t offset) const override;

  const std::string& head() const { return head_; }
  // In ascending order.
  const std::vector<Piece>& pieces() const { return pieces_; }
  // Where the first gap at or after `offset` begins.
  uint64_t held_end(uint64_t offset) const;

 private:
  // The index of the piece with this byte.
  std::optional<size_t> piece_at(uint64_t offset) const;

  std::filesystem::path name_;
  uint64_t size_bytes_;
  std::string head_;
  std::vector<Piece> pieces_;
  std::vector<uint64_t> run_ends_;  // For each piece, its held_end().
};

// Deltafin keeps each trunk tensor and each expert in a file of its own, and an inventory of the Hub's shards.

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
