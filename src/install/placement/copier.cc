#include "install/placement/copier.h"

#include "base/error.h"

namespace millrace {
namespace {

using Spaces = std::span<const std::unique_ptr<DriveSpace>>;

uint32_t pack_copy(const CopyJob& job, std::span<std::byte> bytes, const PlacementFiles& files) {
  if (pack_scales(bytes, files.scales_of(job.extent)) != job.packed_bytes) {
    fail("{} does not pack to its recorded size; run millrace convert-experts-scale4 --undo, and then this again",
         name_of(files.manifest.grid.segment_of(job.extent), files.manifest.catalogue));
  }
  return job.packed_bytes;
}

void write_copies(CopyJob& job, const ShardRange& range, PlacementFiles& files, Spaces spaces,
                  std::span<WriteOrder> orders, const HostMemory& buffer) {
  uint64_t& checksum = files.manifest.checksums.extents[job.extent];
  for_each_drive(job.homes_to_verify, [&](size_t drive) {
    const PageNumber page = files.manifest.drives[drive].pages[job.extent];
    if (try_checksum(spaces[drive]->file(), home_offset(page, range), range.size_bytes, buffer, job.packed_bytes) !=
        checksum) {
      job.writes.push_back({drive, page});
    }
  });
  if (job.writes.empty()) return;
  const PlacementFiles::GoodCopy copy = files.read_good_copy(job.extent, buffer);
  checksum = copy.checksum;
  if (copy.is_checked_source) job.verifies_source = false;
  const uint64_t stored_bytes = job.packed_bytes > 0 ? pack_copy(job, copy.bytes, files) : range.size_bytes;
  const auto pages = buffer.bytes().first(paged_bytes({range.shard, range.offset, stored_bytes}));
  for (const CopyJob::Write& write : job.writes) {
    const auto write_pages = [&] { files.disk.write(spaces[write.drive]->file(), write.page * kPageBytes, pages); };
    write.turn ? orders[write.drive].take_turn(*write.turn, write_pages) : write_pages();
  }
}

void sync_drives(std::span<const CopyJob> jobs, DiskAccess& disk, Spaces spaces) {
  DriveSet written = 0;
  for (const CopyJob& job : jobs) {
    for (const CopyJob::Write& write : job.writes) written |= only_drive(write.drive);
  }
  for_each_drive(written, [&](size_t drive) { disk.sync(spaces[drive]->file()); });
}

void verify_copies(const CopyJob& job, const ShardRange& range, const PlacementFiles& files, Spaces spaces,
                   const HostMemory& buffer) {
  const Manifest& manifest = files.manifest;
  const uint64_t checksum = manifest.checksums.extents[job.extent];
  const auto weight = [&] { return name_of(manifest.grid.segment_of(job.extent), manifest.catalogue); };
  for (const CopyJob::Write& write : job.writes) {
    if (try_checksum(spaces[write.drive]->file(), home_offset(write.page, range), range.size_bytes, buffer,
                     job.packed_bytes) != checksum) {
      fail("{} reads back wrong from the drive {}; check the drive and its cable, or place without it", weight(),
           quote_path(manifest.drives[write.drive].path));
    }
  }
  const std::optional<File>& source = files.sources[range.shard].file;
  if (job.verifies_source && source && try_checksum(*source, range.offset, range.size_bytes, buffer) != checksum) {
    fail("{} in {} no longer reads as it did, so the shard is kept; check its drive, or download it again", weight(),
         quote_path(source->path()));
  }
}

}  // namespace

void run_copy_jobs(std::span<CopyJob> jobs, PlacementFiles& files, Spaces spaces, BulkWorkers& workers) {
  // Jobs take their pages in order, and start in order.
  std::vector<size_t> turns(spaces.size());
  for (CopyJob& job : jobs) {
    for (CopyJob::Write& write : job.writes) {
      if (spaces[write.drive]->grows_in_order()) write.turn = turns[write.drive]++;
    }
  }
  for (const auto& space : spaces) {
    if (space) space->grow();
  }
  std::vector<WriteOrder> orders(spaces.size());
  workers.for_each({0, jobs.size()}, [&](size_t index, const HostMemory& buffer) {
    const ShardRange range = files.manifest.grid.range_of(jobs[index].extent);
    try {
      write_copies(jobs[index], range, files, spaces, orders, buffer);
    } catch (...) {
      for (WriteOrder& order : orders) order.give_up();
      throw;
    }
    return range.size_bytes / 2;
  });
  sync_drives(jobs, files.disk, spaces);
  workers.for_each({0, jobs.size()}, [&](size_t index, const HostMemory& buffer) {
    const ShardRange range = files.manifest.grid.range_of(jobs[index].extent);
    verify_copies(jobs[index], range, files, spaces, buffer);
    return range.size_bytes - range.size_bytes / 2;
  });
}

}  // namespace millrace
