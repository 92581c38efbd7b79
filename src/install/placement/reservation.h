#pragma once

#include <map>

#include "install/placement/mover.h"

namespace millrace {

inline constexpr std::string_view kReservationFolderName = "millrace.incoming";

// The pages on a placement's drives that a shard has been downloaded into so far. The manifest lists them only once the
// shard is verified, so this is what lets an interrupted download go on.
class Reservation {
 public:
  struct Written {
    std::vector<CopyJob::Write> homes;
    uint64_t checksum = kUnknownChecksum;
  };
  using Extents = std::map<size_t, Written>;

  // Reads what an earlier download left, less what is damaged or lies on a drive that is gone or leaves.
  Reservation(const PlacementFiles& files, size_t shard);

  const Extents& extents() const { return extents_; }
  // The pages that a record of version 1 took ahead of the download.
  uint64_t unwritten_bytes() const { return unwritten_bytes_; }

  // Not synced, so whoever goes on from it compares the checksum.
  void record(size_t extent, Written written);
  void forget(size_t extent) { extents_.erase(extent); }
  // Makes the file say what this does.
  void rewrite();
  void remove();

 private:
  void read_version_1(const File& file);
  void read_entries(const File& file);
  bool add_home(uint64_t extent, uint64_t drive_id, PageNumber page);
  std::string encode_entries(size_t extent) const;

  const PlacementFiles& files_;
  size_t shard_;
  std::filesystem::path path_;
  Extents extents_;
  uint64_t unwritten_bytes_ = 0;
  std::optional<File> file_;
};

void remove_reservations(const std::filesystem::path& root, DiskAccess& disk);

}  // namespace millrace
