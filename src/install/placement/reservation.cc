#include "install/placement/reservation.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/record.h"

namespace millrace {
namespace {

constexpr RecordFormat kReservationFormat = {"MILLRSRV", 2, "delete it"};
constexpr RecordFormat kFirstReservationFormat = {"MILLRSRV", 1, "delete it"};
constexpr uint64_t kReservationHeadBytes = kRecordHeadBytes + 2 * sizeof(uint64_t);

struct ReservationEntry {
  uint32_t extent = 0;
  PageNumber page = 0;
  uint64_t drive_id = 0;
  uint64_t checksum = 0;
  uint32_t copy = 0;  // The first of an extent's copies drops its earlier entries.
  uint32_t seal = 0;

  uint32_t right_seal() const {
    return static_cast<uint32_t>(checksum_of(std::as_bytes(std::span(this, 1)).first(sizeof *this - sizeof seal)));
  }
};

}  // namespace

Reservation::Reservation(const PlacementFiles& files, size_t shard)
    : files_(files),
      shard_(shard),
      path_(files.root / kReservationFolderName / (files.manifest.catalogue.shards[shard].file_name + ".pages")) {
  if (is_absent(path_)) return;
  try {
    const File file = File::open(path_);
    uint32_t version = 0;
    file.read_at(kReservationFormat.magic.size(), std::as_writable_bytes(std::span(&version, 1)));
    version == kFirstReservationFormat.version ? read_version_1(file) : read_entries(file);
  } catch (const Error&) {
    extents_.clear();
  }
}

void Reservation::read_version_1(const File& file) {
  constexpr size_t kEntryBytes = 20;
  uint64_t next_extent = 0;
  const uint64_t record_bytes = std::max(file.size_bytes(), uint64_t{sizeof next_extent}) - sizeof next_extent;
  RecordReader record(file, record_bytes, kFirstReservationFormat);
  record.check(record.take<uint64_t>() == files_.manifest.id);
  file.read_at(record_bytes, std::as_writable_bytes(std::span(&next_extent, 1)));
  for (size_t left = record.take_count(kEntryBytes); left > 0; --left) {
    const auto extent = record.take<uint64_t>();
    const auto drive_id = record.take<uint64_t>();
    if (!add_home(extent, drive_id, record.take<PageNumber>()) || extent < next_extent) continue;
    unwritten_bytes_ += files_.manifest.grid.range_of(extent).size_bytes;
    extents_.erase(extent);
  }
}

void Reservation::read_entries(const File& file) {
  RecordReader head(file, kReservationHeadBytes, kReservationFormat);
  head.check(head.take<uint64_t>() == files_.manifest.id);
  std::vector<ReservationEntry> entries((file.size_bytes() - kReservationHeadBytes) / sizeof(ReservationEntry));
  file.read_at(kReservationHeadBytes, std::as_writable_bytes(std::span(entries)));
  for (const ReservationEntry& entry : entries) {
    if (entry.seal != entry.right_seal()) break;
    if (entry.copy == 0) extents_.erase(entry.extent);
    if (add_home(entry.extent, entry.drive_id, entry.page)) extents_[entry.extent].checksum = entry.checksum;
  }
}

bool Reservation::add_home(uint64_t extent, uint64_t drive_id, PageNumber page) {
  const Manifest& manifest = files_.manifest;
  const IndexRange extents = manifest.grid.extents_of_shard(shard_);
  const auto placed = std::ranges::find(manifest.drives, drive_id, &PlacedDrive::id);
  if (extent < extents.first || extent >= extents.end || placed == manifest.drives.end()) return false;
  const auto drive = static_cast<size_t>(placed - manifest.drives.begin());
  const std::optional<File>& data = files_.drives[drive].data;
  if (placed->bytes_per_second == 0 || !data ||
      page * kPageBytes + paged_bytes(manifest.grid.range_of(extent)) > data->size_bytes()) {
    return false;
  }
  extents_[extent].homes.push_back({drive, page});
  return true;
}

std::string Reservation::encode_entries(size_t extent) const {
  const Written& written = extents_.at(extent);
  std::string bytes;
  for (uint32_t copy = 0; copy < written.homes.size(); ++copy) {
    const CopyJob::Write& home = written.homes[copy];
    ReservationEntry entry{static_cast<uint32_t>(extent), home.page, files_.manifest.drives[home.drive].id,
                           written.checksum, copy};
    entry.seal = entry.right_seal();
    bytes.append(reinterpret_cast<const char*>(&entry), sizeof entry);
  }
  return bytes;
}

void Reservation::record(size_t extent, Written written) {
  extents_[extent] = std::move(written);
  if (file_) return files_.disk.write(*file_, file_->size_bytes(), bytes_of(encode_entries(extent)));
  rewrite();
  file_ = files_.disk.open_for_writing(path_);
}

void Reservation::rewrite() {
  if (extents_.empty()) return remove();
  file_.reset();
  RecordWriter head(kReservationFormat);
  head.put<uint64_t>(files_.manifest.id);
  std::string content = std::move(head).seal();
  for (const auto& [extent, written] : extents_) content += encode_entries(extent);
  files_.disk.create_folder(path_.parent_path());
  files_.disk.replace(path_, content);
}

void Reservation::remove() {
  extents_.clear();
  file_.reset();
  if (!is_absent(path_)) files_.disk.remove(path_);
}

void remove_reservations(const std::filesystem::path& root, DiskAccess& disk) {
  const std::filesystem::path folder = root / kReservationFolderName;
  if (is_absent(folder)) return;
  for (const std::string& name : list_folder(folder)) disk.remove(folder / name);
  disk.remove(folder);
}

}  // namespace millrace
