#include "install/placed_target.h"

#include "base/error.h"
#include "storage/placement/drive_choice.h"

namespace millrace {
namespace {

std::vector<std::filesystem::path> given_paths(const PlaceRequest& request) {
  return request.drives.empty() ? std::vector<std::filesystem::path>() : checked_paths(request);
}

}  // namespace

Intake::Intake(const PlaceRequest& request, DiskAccess& disk)
    : files(request.model_root, given_paths(request), disk, request.notice) {
  files.check_nothing_is_lost();
}

void Intake::prepare(const PlaceRequest& request, std::span<const uint64_t> shard_ends) {
  Manifest& manifest = files.manifest;
  forget_empty_missing_drives(files, false);
  std::vector<PlanDrive> drives = rate_drives(files, request, checked_paths(request));
  measure_capacities(files, false, drives);
  manifest.settled = false;
  plan = make_plan(files, request, drives, manifest.packed, [&](size_t extent) {
    const ShardRange range = manifest.grid.range_of(extent);
    return range.offset < shard_ends[range.shard] || files.has_copy(extent);
  });
  // The manifest comes first, so that nothing is ever on a drive that it does not list.
  files.commit();
  spaces.resize(drives.size());
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (drives[drive].bytes_per_second > 0) {
      spaces[drive] = std::make_unique<DriveSpace>(files.disk, files.open_for_writing(drive));
    }
  }
  files.write_spare_manifests();
  files.write_spare_model_files();
}

PlacedTarget::PlacedTarget(Intake& intake, uint32_t shard, uint64_t end)
    : intake_(intake),
      manifest_(intake.files.manifest),
      grid_(manifest_.grid),
      shard_(shard),
      wanted_{grid_.extents_of_shard(shard).first, extent_at(end - 1) + 1},
      reservation_(intake.files, shard),
      gatherer_(grid_, shard) {
  const Reservation::Homes& reserved = reservation_.homes();
  bool fits = reserved.empty() || reserved.rbegin()->first < wanted_.end;
  for (size_t extent = wanted_.first; fits && extent < wanted_.end; ++extent) {
    fits = reserved.contains(extent) || manifest_.homes_of(extent) != 0;
  }
  if (!fits) reservation_.forget();
}

bool PlacedTarget::is_held(size_t extent) const {
  if (reservation_.homes().contains(extent)) return extent < reservation_.next_extent();
  return !replaces_all_ && manifest_.homes_of(extent) != 0;
}

DownloadTarget::Stretch PlacedTarget::stretch_at(uint64_t offset) const {
  size_t extent = extent_at(offset);
  const bool holds = is_held(extent);
  while (extent + 1 < grid_.extents_of_shard(shard_).end && is_held(extent + 1) == holds) ++extent;
  const ShardRange last = grid_.range_of(extent);
  return {last.offset + last.size_bytes, holds};
}

void PlacedTarget::replay(uint64_t offset, uint64_t end, const ByteSink& sink) const {
  const HostMemory buffer = make_extent_buffer();
  for (size_t extent = extent_at(offset); extent <= extent_at(end - 1); ++extent) {
    if (const auto reserved = reservation_.homes().find(extent); reserved != reservation_.homes().end()) {
      const ShardRange range = grid_.range_of(extent);
      const CopyJob::Write& home = reserved->second.front();
      const std::optional<File>& data = intake_.files.drives[home.drive].data;
      if (data) sink(read_extent(*data, home_offset(home.page, range), range.size_bytes, buffer));
    } else {
      // The sizes of packed extents are one list for all shards.
      std::unique_lock lock(intake_.mutex);
      const std::span<const std::byte> bytes = intake_.files.read_good_copy(extent, buffer).bytes;
      lock.unlock();
      sink(bytes);
    }
  }
}

uint64_t PlacedTarget::reserved_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [extent, writes] : reservation_.homes())
    bytes += is_held(extent) ? 0 : grid_.range_of(extent).size_bytes;
  return bytes;
}

void PlacedTarget::reserve() {
  const std::lock_guard lock(intake_.mutex);
  Reservation::Homes homes;
  for (size_t extent = wanted_.first; extent < wanted_.end; ++extent) {
    if (is_held(extent)) continue;
    for_each_drive(intake_.plan.homes[extent], [&](size_t drive) {
      homes[extent].push_back({drive, intake_.spaces[drive]->take(pages_of(grid_.range_of(extent)))});
    });
  }
  // A later set-up takes new pages from the files' ends, so these must lie within the files before they are recorded.
  for (const auto& space : intake_.spaces) {
    if (!space) continue;
    space->grow();
    intake_.files.disk.sync(space->file());
  }
  reservation_.begin(std::move(homes));
}

void PlacedTarget::write(uint64_t offset, std::span<const std::byte> bytes) {
  if (reservation_.homes().empty()) reserve();
  gatherer_.add(offset, bytes, [&](size_t extent, const ShardRange& range, const HostMemory& buffer) {
    for (const CopyJob::Write& home : reservation_.homes().at(extent)) {
      intake_.files.disk.write(intake_.spaces[home.drive]->file(), home.page * kPageBytes,
                               buffer.bytes().first(paged_bytes(range)));
    }
    reservation_.record_written(extent);
  });
}

void PlacedTarget::start_over() {
  // Pages that the manifest does not list yet are used again, if they cover the shard.
  Reservation::Homes homes = reservation_.homes();
  reservation_.remove();
  if (homes.size() == wanted_.size()) reservation_.begin(std::move(homes));
  replaces_all_ = true;
}

void PlacedTarget::read_back(const Scan& scan) {
  for (const auto& space : intake_.spaces) {
    if (space) intake_.files.disk.sync(space->file());
  }
  const HostMemory buffer = make_extent_buffer();
  for (const auto& [extent, writes] : reservation_.homes()) {
    const ShardRange range = grid_.range_of(extent);
    for (const CopyJob::Write& home : writes) {
      if (try_checksum(intake_.spaces[home.drive]->file(), home_offset(home.page, range), range.size_bytes, buffer) ==
          scan.extent_checksums()[extent - wanted_.first]) {
        continue;
      }
      const std::string drive = quote_path(manifest_.drives[home.drive].path);
      reservation_.remove();
      fail("{} reads back wrong from the drive {}; check the drive and its cable, or set up without it",
           quote(manifest_.catalogue.shards[shard_].file_name), drive);
    }
  }
}

void PlacedTarget::finish(const Scan& scan) {
  if (reservation_.homes().empty()) return;
  read_back(scan);
  const std::lock_guard lock(intake_.mutex);
  manifest_.checksums.headers[shard_] = scan.header_checksum();
  for (const auto& [extent, writes] : reservation_.homes()) {
    manifest_.checksums.extents[extent] = scan.extent_checksums()[extent - wanted_.first];
    manifest_.packed.set(extent, 0);
    for (PlacedDrive& drive : manifest_.drives) drive.pages[extent] = kNoPage;
    for (const CopyJob::Write& home : writes) manifest_.drives[home.drive].pages[extent] = home.page;
  }
  intake_.files.commit();
  reservation_.remove();
}

}  // namespace millrace
