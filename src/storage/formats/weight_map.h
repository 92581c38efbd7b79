#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/host_memory.h"
#include "base/units.h"
#include "storage/checkpoint/catalogue.h"

namespace millrace {

// Extents are cut at a power of two no larger than this, counted from the page in which their weight begins.
inline constexpr uint64_t kMaxExtentBytes = 512 * kKiB;

// One copy of an extent. Its offset has the same place within a page as the extent has in its shard.
struct Home {
  uint32_t drive = 0;                // Index into WeightMap::drives().
  std::shared_ptr<const File> file;  // Null if the drive or the file is missing.
  uint64_t offset = 0;
  uint32_t packed_bytes = 0;  // If not 0, it holds this many bytes for expand_scales(), and the extent has a checksum.
};

// Checks the reads of extents that have no recorded checksum.
class ReadWitness {
 public:
  virtual ~ReadWitness() = default;
  // What is wrong with these bytes of an extent, or nothing. Thread-safe.
  virtual std::string see(size_t extent, std::span<const std::byte> bytes) = 0;
};

// The unit of reading and checking. A weight's extents meet at page boundaries, so direct reads from different drives
// fill one buffer without overlap.
struct Extent {
  uint64_t shard_offset = 0;
  uint64_t size_bytes = 0;
  std::optional<uint64_t> checksum;      // checksum_of() its bytes, as in the shard.
  std::vector<Home> homes;               // Never empty in an opened model.
  std::shared_ptr<ReadWitness> witness;  // Only where there is no checksum.
  size_t number = 0;                     // For the witness.
};

enum class DriveKind : uint8_t {
  kPlain,
  kLoose,      // Some of its files have a ByteSource.
  kDownloads,  // Experts from the Hub that were kept on disk. One that is gone or damaged is fetched again.
  kHub,
};

struct DriveInfo {
  std::string name;  // For messages: the folder on it.
  bool bypasses_cache = false;
  double bytes_per_second = 0;  // A first guess for the scheduler; 0 if unknown.
  DriveKind kind = DriveKind::kPlain;
  bool is_mirror = false;
};

// Memory that holds a range's first page at `offset`, and the rest after it.
struct InPlaceMemory {
  std::shared_ptr<HostMemory> memory;
  uint64_t offset = 0;
};

// A fault of a drive or of a file on it, and so of no request.
class ReadError : public Error {
 public:
  using Error::Error;

  std::optional<ShardRange> range;  // Unknown if it happened on another host.
};

// A shipped weight that none of its homes delivers.
class UnreadableWeight : public ReadError {
 public:
  using ReadError::ReadError;
};

// Why a range could not be read.
struct ReadFailure {
  std::string message;           // With the remedy, as an Error's.
  bool has_wrong_bytes = false;  // The drive delivered bytes, but they failed their check.
};

// Says where a checkpoint's bytes can be read. Shards in place, mirrors and stripes differ only in this.
class WeightMap {
 public:
  virtual ~WeightMap() = default;
  virtual const std::vector<DriveInfo>& drives() const = 0;
  // The consecutive extents that cover a weight (a trunk tensor or a whole expert) or a part of one. The first and the
  // last may reach beyond a part, but never beyond its weight.
  virtual std::vector<Extent> extents_of(const ShardRange& range) const = 0;
  // Where emulated drives keep a range in memory, a read of it lands right there, and so takes no core's time, as a
  // real one takes none. It is still paced and checked.
  virtual std::optional<InPlaceMemory> in_place_memory_of(const ShardRange& /*range*/) const { return std::nullopt; }
  // Throws the Error for a range that none of its homes delivered.
  virtual void fail_read(const ShardRange& /*range*/, const ReadFailure& failure) const {
    throw Error(failure.message);
  }
  // What the threads that read have had to tell the user since the last call.
  virtual std::vector<std::string> take_notices() const { return {}; }
};

}  // namespace millrace
