// Reading what is installed against its checksums and digests.
#pragma once

#include "install/doctor/doctor.h"
#include "storage/checkpoint/origin.h"
#include "storage/reading/stored_model.h"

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

// Whether this copy of an extent passes its checksum. It leaves the bytes in `buffer`.
bool is_sound(const Extent& extent, const Home& home, const HostMemory& buffer);

// Comparing plain files with the sizes and digests that set-up recorded.

struct FileFault {
  std::string name;
  std::string cause;
};

// Of the recorded files for which `is_audited`. Weights are read only if the request is deep.
std::vector<FileFault> audit_files(const DoctorRequest& request, const std::filesystem::path& folder,
                                   const Origin& origin, const std::function<bool(const OriginFile&)>& is_audited);

// Has the next set-up verify these files, and replace them if need be.
void distrust_files(const std::filesystem::path& folder, Origin origin, std::span<const FileFault> faults,
                    DiskAccess& disk);

// Gives the plain shards the Hub's headers, and returns the names of those that had another. A damaged header hides
// where a shard's extents lie, so it must be mended before they can be.
std::vector<std::string> mend_headers(const DoctorRequest& request, const Origin& origin, DiskAccess& disk,
                                      const Cancellation& cancellation);

// Writes good bytes over each copy: from another home, from the shard, or from the Hub. Bytes that fail the checksum
// are never written.
//
// It leaves alone a shard or a mirror that may hold other weights. It takes their copies out of `damage`, and returns a
// line for each, as an Error's.
std::vector<std::string> refill(const DoctorRequest& request, const StoredModel& model,
                                std::vector<DamagedCopy>& damage, DiskAccess& disk, const Cancellation& cancellation);

}  // namespace millrace
