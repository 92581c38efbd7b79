#include "storage/placement/reservation.h"

#include <algorithm>

#include "base/error.h"
#include "base/record.h"

namespace millrace {
namespace {

constexpr RecordFormat kReservationFormat = {"MILLRSRV", 1, "delete it"};
constexpr std::string_view kFolderName = "millrace.incoming";
constexpr size_t kReservedEntryBytes = 20;

}  // namespace

Reservation::Reservation(const PlacementFiles& files, size_t shard)
    : files_(files), path_(files.root / kFolderName / (files.manifest.catalogue.shards[shard].file_name + ".pages")) {
  if (is_absent(path_)) return;
  const Manifest& manifest = files.manifest;
  const IndexRange extents = manifest.grid.extents_of_shard(shard);
  try {
    const File file = File::open(path_);
    const uint64_t record_bytes = std::max(file.size_bytes(), uint64_t{sizeof next_extent_}) - sizeof next_extent_;
    RecordReader record(file, record_bytes, kReservationFormat);
    record.check(record.take<uint64_t>() == manifest.id);
    for (size_t left = record.take_count(kReservedEntryBytes); left > 0; --left) {
      const auto extent = record.take<uint64_t>();
      const auto id = record.take<uint64_t>();
      const auto placed = std::find_if(manifest.drives.begin(), manifest.drives.end(),
                                       [&](const PlacedDrive& drive) { return drive.id == id; });
      const auto drive = static_cast<size_t>(placed - manifest.drives.begin());
      record.check(extent >= extents.first && extent < extents.end && placed != manifest.drives.end() &&
                   placed->bytes_per_second > 0 && files.drives[drive].data);
      const auto page = record.take<PageNumber>();
      homes_[extent].push_back({drive, page});
    }
    file.read_at(record_bytes, std::as_writable_bytes(std::span(&next_extent_, 1)));
  } catch (const Error&) {
    homes_.clear();
  }
}

void Reservation::begin(Homes homes) {
  homes_ = std::move(homes);
  next_extent_ = 0;
  file_.reset();
  size_t count = 0;
  for (const auto& [extent, writes] : homes_) count += writes.size();
  RecordWriter record(kReservationFormat);
  record.put<uint64_t>(files_.manifest.id);
  record.put<uint32_t>(count);
  for (const auto& [extent, writes] : homes_) {
    for (const CopyJob::Write& write : writes) {
      record.put<uint64_t>(extent);
      record.put<uint64_t>(files_.manifest.drives[write.drive].id);
      record.put<PageNumber>(write.page);
    }
  }
  files_.disk.create_folder(path_.parent_path());
  files_.disk.replace(path_, std::move(record).seal() + std::string(sizeof next_extent_, '\0'));
}

// Not synced. If a power cut keeps this and loses the extent, the shard fails its digest and is fetched again.
void Reservation::record_written(size_t extent) {
  if (!file_) file_ = File::open_for_writing(path_);
  next_extent_ = extent + 1;
  file_->write_at(file_->size_bytes() - sizeof next_extent_, std::as_bytes(std::span(&next_extent_, 1)));
}

void Reservation::remove() {
  homes_.clear();
  file_.reset();
  files_.disk.remove(path_);
}

void remove_reservations(const std::filesystem::path& root, DiskAccess& disk) {
  const std::filesystem::path folder = root / kFolderName;
  if (is_absent(folder)) return;
  for (const std::string& name : list_folder(folder)) disk.remove(folder / name);
  disk.remove(folder);
}

}  // namespace millrace
