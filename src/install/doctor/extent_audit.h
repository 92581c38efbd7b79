#pragma once

#include "install/doctor/doctor.h"
#include "storage/reading/stored_model.h"

// Reading every copy of every weight against its extents' checksums.
namespace millrace {

struct DamagedCopy {
  ShardRange weight;
  Extent extent;
  size_t home = 0;

  // The file on disk, and where the copy begins in it.
  FilePlace place() const;
};

struct ExtentAudit {
  uint64_t checked_bytes = 0;
  std::vector<DamagedCopy> damage;
  std::vector<bool> is_unchecked;  // For each shard: some of its bytes have no checksum.
};

ExtentAudit audit_ranges(const StoredModel& model, std::span<const ShardRange> ranges, const ByteProgress& progress);

// For an extent with a checksum. It leaves the bytes in `buffer`.
bool is_sound(const Extent& extent, const Home& home, const HostMemory& buffer);

}  // namespace millrace
