#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "storage/formats/weight_map.h"
#include "storage/reading/buffer_pool.h"

namespace millrace {

enum class Priority : uint8_t {
  kDemand,  // A pass is waiting for it.
  kLikely,  // Read ahead, and almost sure to be needed.
  kGuess,   // Read ahead, with so little in flight that a wrong guess delays nobody for long.
};

// Bytes that were read and checked, and the buffer that holds them. No drive writes to it any more.
struct Landed {
  std::shared_ptr<const HostMemory> buffer;
  std::span<const std::byte> bytes;
};

// The reading of one range. Only the scheduler looks inside, and under its lock.
struct Fetch {
  // What has happened to an extent at one of its homes.
  struct Tries {
    uint8_t failures = 0;
    bool under_way = false;
  };

  struct Piece {
    Extent extent;
    std::vector<Tries> tries;  // One for each home.
    bool wanted = true;        // It needs a read that has not been started.
    bool landed = false;
    // A drive may still write to its part of the buffer, so another read of it must go elsewhere.
    bool buffer_in_use = false;
    std::shared_ptr<HostMemory> landed_aside;  // Where it is, if not in the buffer.
    std::string last_fault;

    uint64_t stored_bytes(size_t home) const {
      return extent.homes[home].packed_bytes > 0 ? extent.homes[home].packed_bytes : extent.size_bytes;
    }
    // Direct reads are whole pages.
    uint64_t lead_bytes() const { return extent.shard_offset % kPageBytes; }
    uint64_t read_bytes(size_t home) const { return round_up(lead_bytes() + stored_bytes(home), kPageBytes); }
    uint64_t buffer_bytes() const { return round_up(lead_bytes() + extent.size_bytes, kPageBytes); }
    bool is_under_way() const;
  };

  Fetch(const ShardRange& wanted_range, std::string weight_name, std::vector<Extent> extents, BufferPool pool,
        Priority first_priority, const std::optional<InPlaceMemory>& in_place = std::nullopt);

  // Needs no lock, so a caller can poll it without holding up the drives.
  bool has_landed() const { return missing == 0; }
  bool ended() const { return missing == 0 || !failure.empty(); }
  // Where a piece's pages belong.
  size_t buffer_offset(const Piece& piece) const;
  // Brings the pieces together once all have landed, in a new buffer if a straggler still holds the first.
  Landed assemble();

  ShardRange range;
  std::string name;
  Priority priority;
  BufferPool buffers;
  std::shared_ptr<HostMemory> buffer;
  std::optional<uint64_t> in_place_offset;  // If the buffer is a loan.
  std::vector<Piece> pieces;
  std::atomic<size_t> missing;
  std::string failure;

  uint64_t bytes_begun = 0;  // Both as stored.
  uint64_t bytes_landed = 0;
  uint32_t last_drive = 0;  // The one that delivered the last piece, and when.
  double last_seconds = 0;
};

}  // namespace millrace
