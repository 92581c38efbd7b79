// Tiles of the trunk that the first host would have to read in every pass, held and multiplied by other hosts instead.
#pragma once

#include <map>

#include "compute/executor/trunk_layout.h"
#include "compute/hosts/host_group.h"

namespace millrace {

// For more rows, the network takes longer for the activations than the drives do for the weights.
inline constexpr size_t kMostRemoteRows = 8;

// For each of the layout's tiles, the rank that is to hold it, or 0. `spare_bytes` is by rank.
std::vector<size_t> choose_holders(std::span<const StoredMatrix> wide, const TrunkLayout& layout,
                                   std::span<const uint64_t> spare_bytes);

// The first host's side.
class RemoteTiles {
 public:
  // Sends the tiles.
  RemoteTiles(HostGroup& hosts, std::span<const StoredMatrix> wide, const TrunkLayout& layout, RangeReader& reader,
              const ByteProgress& progress);

  uint64_t held_bytes() const { return held_bytes_; }
  bool holds(const TrunkTile& tile) const { return !tile.is_on_host && held_.contains(key_of(tile)); }

  // For tiles of one matrix. finish() must follow.
  void start(Backend& backend, std::span<const TrunkTile> tiles, Rows input);
  void finish(Backend& backend, Rows output);

 private:
  struct Held {
    size_t rank = 0;
    size_t number = 0;  // Among that host's.
    uint64_t size_bytes = 0;
  };

  static std::array<size_t, 3> key_of(const TrunkTile& tile) { return {tile.matrix, tile.first_row, tile.rows}; }

  HostGroup& hosts_;
  std::map<std::array<size_t, 3>, Held> held_;
  uint64_t held_bytes_ = 0;
  std::map<size_t, std::vector<TrunkTile>> awaited_;  // By rank.
};

// A helper's side.
class HeldTiles {
 public:
  uint64_t size_bytes() const { return size_bytes_; }
  // Returns its number.
  size_t hold(Received& tile);
  // `cpu` computes in the host's memory.
  Message multiply(Backend& cpu, Received& question) const;

 private:
  std::vector<std::pair<Matrix, HostMemory>> tiles_;
  uint64_t size_bytes_ = 0;
};

}  // namespace millrace
