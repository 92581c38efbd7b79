#include "install/setup/placed_target.h"

#include "base/checksum.h"
#include "base/error.h"
#include "install/placement/drive_choice.h"
#include "install/setup/transfer.h"
#include "storage/formats/locks.h"

namespace millrace {
namespace {

std::vector<std::filesystem::path> given_paths(const PlaceRequest& request) {
  return request.drives.empty() ? std::vector<std::filesystem::path>() : checked_paths(request);
}

}  // namespace

OpenPlacement::OpenPlacement(const PlaceRequest& request, const ModelConfig& config, DiskAccess& disk)
    : files(request.model_root,
            {.given_drives = given_paths(request),
             .progress = request.progress("checking the shards"),
             .config = &config},
            disk, request.notice) {}

void OpenPlacement::prepare(const PlaceRequest& request, std::span<const uint64_t> shard_ends) {
  Manifest& manifest = files.manifest;
  forget_unlabelled_drives(files, false);
  std::vector<PlanDrive> drives = rate_drives(files, request, checked_paths(request));
  measure_capacities(files, false, drives);
  manifest.settled = false;
  plan = make_plan(files, request, drives, manifest.packed, [&](size_t extent) {
    const ShardRange range = manifest.grid.range_of(extent);
    return range.offset < shard_ends[range.shard] || files.has_copy(extent);
  });
  std::vector<std::optional<File>> data_files = files.begin_changes();

  std::vector<std::vector<PageRun>> reserved(drives.size());
  for (size_t shard = 0; shard < shard_ends.size(); ++shard) {
    Reservation reservation(files, shard);
    reservation.rewrite();
    for (const auto& [extent, written] : reservation.extents()) {
      for (const CopyJob::Write& home : written.homes) {
        reserved[home.drive].push_back({home.page, pages_of(manifest.grid.range_of(extent))});
      }
    }
  }
  const bool may_free = !has_readers(files.root);
  spaces.resize(drives.size());
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    std::optional<File>& data = data_files[drive];
    if (!data) continue;
    spaces[drive] = std::make_unique<DriveSpace>(files.disk, std::move(*data));
    if (may_free) spaces[drive]->give_back(manifest, drive, std::move(reserved[drive]));
  }
}

PlacedTarget::PlacedTarget(OpenPlacement& placement, uint32_t shard, bool may_overwrite)
    : placement_(placement),
      manifest_(placement.files.manifest),
      grid_(manifest_.grid),
      shard_(shard),
      may_overwrite_(may_overwrite),
      reservation_(placement.files, shard),
      gatherer_(grid_, shard) {}

bool PlacedTarget::is_held(size_t extent) const {
  return reservation_.extents().contains(extent) ||
         (!replaces_all_ && !damaged_.contains(extent) && placement_.files.readable_homes(extent) != 0);
}

DownloadTarget::Stretch PlacedTarget::stretch_at(uint64_t offset) const {
  size_t extent = extent_at(offset);
  const bool holds = is_held(extent);
  while (extent + 1 < grid_.extents_of_shard(shard_).end && is_held(extent + 1) == holds) ++extent;
  const ShardRange last = grid_.range_of(extent);
  return {last.offset + last.size_bytes, holds};
}

// Empty if it is damaged.
std::span<const std::byte> PlacedTarget::read_held(size_t extent, const HostMemory& buffer) const {
  const auto reserved = reservation_.extents().find(extent);
  if (reserved == reservation_.extents().end()) {
    // The sizes of packed extents are one list for all shards.
    const std::lock_guard lock(placement_.mutex);
    return placement_.files.read_from_homes(extent, buffer);
  }
  const ShardRange range = grid_.range_of(extent);
  const uint64_t known = reserved->second.checksum;
  for (const CopyJob::Write& home : reserved->second.homes) {
    const std::optional<File>& data = placement_.files.drives[home.drive].data;
    const auto found =
        data ? try_checksum(*data, home_offset(home.page, range), range.size_bytes, buffer) : std::nullopt;
    if (!found || (known != kUnknownChecksum && found != known)) return {};
  }
  return buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes);
}

void PlacedTarget::replay(uint64_t offset, uint64_t end, const ByteSink& sink) {
  const HostMemory buffer = make_extent_buffer();
  for (size_t extent = extent_at(offset); extent <= extent_at(end - 1); ++extent) {
    const std::span<const std::byte> bytes = read_held(extent, buffer);
    if (bytes.empty()) {
      reservation_.forget(extent);
      damaged_.insert(extent);
      return;
    }
    sink(bytes);
  }
}

void PlacedTarget::write(uint64_t offset, std::span<const std::byte> bytes) {
  gatherer_.add(offset, bytes, [&](size_t extent, const ShardRange& range, const HostMemory& buffer) {
    Reservation::Written written{{}, checksum_of(buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes))};
    require(placement_.plan.homes[extent] != 0, "what is downloaded has a home in the plan");
    for_each_drive(placement_.plan.homes[extent], [&](size_t drive) {
      const std::lock_guard lock(placement_.writing[drive]);
      DriveSpace& space = *placement_.spaces[drive];
      const PageNumber page = written.homes.emplace_back(CopyJob::Write{drive, space.take(pages_of(range))}).page;
      placement_.files.disk.write(space.file(), page * kPageBytes, buffer.bytes().first(paged_bytes(range)));
    });
    reservation_.record(extent, std::move(written));
  });
}

void PlacedTarget::start_over() {
  const Reservation::Extents extents = reservation_.extents();
  reservation_.remove();
  for (const auto& [extent, written] : extents) {
    for (const CopyJob::Write& home : written.homes) {
      // After a kill, the record can outlast the commit of its pages.
      if (manifest_.drives[home.drive].pages[extent] == home.page) continue;
      const std::lock_guard lock(placement_.writing[home.drive]);
      placement_.spaces[home.drive]->put_back({home.page, pages_of(grid_.range_of(extent))});
    }
  }
  replaces_all_ = true;
}

void PlacedTarget::read_back(const Scan& scan) {
  for (const auto& space : placement_.spaces) {
    if (space) placement_.files.disk.sync(space->file());
  }
  const HostMemory buffer = make_extent_buffer();
  const std::string name = quote(manifest_.catalogue.shards[shard_].file_name);
  for (const auto& [extent, written] : reservation_.extents()) {
    const ShardRange range = grid_.range_of(extent);
    const uint64_t checksum = scan.extent_checksums().at(extent - grid_.extents_of_shard(shard_).first);
    if (const uint64_t known = manifest_.checksums.extents[extent];
        !may_overwrite_ && known != kUnknownChecksum && known != checksum) {
      reservation_.remove();
      throw OtherWeights(fmt::format(
          "the Hub's {} has other weights than were placed; put back that shard, or check --repo and --revision",
          name));
    }
    for (const CopyJob::Write& home : written.homes) {
      const File& file = placement_.spaces[home.drive]->file();
      if (try_checksum(file, home_offset(home.page, range), range.size_bytes, buffer) == checksum) continue;
      fail("{} reads back wrong from the drive {}; check the drive and its cable, or set up without it", name,
           quote_path(manifest_.drives[home.drive].path));
    }
  }
}

void PlacedTarget::finish(const Scan& scan) {
  // An earlier, longer download may have left these extents, and no digest has checked them.
  const size_t first = grid_.extents_of_shard(shard_).first;
  while (is_unfinished() && reservation_.extents().rbegin()->first >= first + scan.extent_checksums().size()) {
    reservation_.forget(reservation_.extents().rbegin()->first);
  }
  if (!is_unfinished()) return;
  read_back(scan);
  const std::lock_guard lock(placement_.mutex);
  manifest_.checksums.headers[shard_] = scan.header_checksum();
  for (const auto& [extent, written] : reservation_.extents()) {
    manifest_.checksums.extents[extent] = scan.extent_checksums()[extent - first];
    manifest_.packed.set(extent, 0);
    for (PlacedDrive& drive : manifest_.drives) drive.pages[extent] = kNoPage;
    for (const CopyJob::Write& home : written.homes) manifest_.drives[home.drive].pages[extent] = home.page;
  }
  placement_.files.commit();
  reservation_.remove();
}

}  // namespace millrace
