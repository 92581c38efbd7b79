#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "base/cancellation.h"
#include "base/file.h"
#include "base/progress.h"
#include "base/units.h"

namespace millrace {

inline constexpr uint64_t kDefaultSampleBytes = kGiB;
// Every file of a sample holds at least this much, so no trial may read more at once.
inline constexpr uint64_t kMinSampleFileBytes = 4 * kMiB;

// Where reads of a sample may come from.
enum class Caching : uint8_t {
  kBypassed,    // The drive.
  kDropped,     // The page cache, which is asked to forget each read.
  kOutOfReach,  // A cache that no request empties: that of ZFS, a FUSE driver or a server.
  kMemoryOnly,  // There is no drive, as in tmpfs.
};

// Really stored bytes on the drive that holds a folder, open for read trials.
struct DriveSample {
  std::filesystem::path folder;
  std::vector<std::shared_ptr<const File>> files;
  uint64_t size_bytes = 0;
  bool is_trial_file = false;
  Caching caching = Caching::kBypassed;
};

// Fails unless `folder` is one.
void check_drive_folder(const std::filesystem::path& folder);

// Prefers large files that lie under `folder` already, since many SSDs read fresh data faster than settled data. If
// they hold less than `size_bytes`, it writes a trial file of that size, which has no name and so vanishes with the
// sample or the process. If it cannot, it makes do with those files.
//
// Without a size it aims for kDefaultSampleBytes, and writes less on a drive that is slow or nearly full.
DriveSample take_drive_sample(const std::filesystem::path& folder, std::optional<uint64_t> size_bytes,
                              const ByteProgress& progress, const Cancellation& cancellation);

}  // namespace millrace
