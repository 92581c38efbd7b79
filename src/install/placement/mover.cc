#include "install/placement/mover.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "install/placement/reservation.h"
#include "storage/formats/locks.h"
#include "storage/formats/manifest.h"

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

namespace {

namespace fs = std::filesystem;

// Each batch rewrites the manifest, and a kill loses one batch at most.
constexpr uint64_t kMostBatches = 100;
constexpr uint64_t kLeastBatchBytes = kGiB;
// Gaps that take less than this part of a data file are not worth rewriting it for.
constexpr uint64_t kToleratedGapDivisor = 100;
// With room for less than this part of a batch, closing gaps would mostly write manifests.
constexpr uint64_t kLeastRoundDivisor = 64;

class Mover {
 public:
  Mover(PlacementFiles& files, const PlacementPlan& plan, const PlaceRequest& request)
      : files_(files),
        manifest_(files.manifest),
        grid_(files.manifest.grid),
        plan_(plan),
        request_(request),
        batch_bytes_(request.batch_bytes.value_or(std::max(kLeastBatchBytes, grid_.total_bytes() / kMostBatches))),
        waiting_in_shard_(files.sources.size()) {}

  bool run(const std::string& activity) {
    // From here on, the pages of unfinished downloads count as free.
    remove_reservations(files_.root, files_.disk);
    if (!is_absent(files_.root / kKeptManifestName)) files_.disk.remove(files_.root / kKeptManifestName);
    manifest_.settled = false;
    open_drives();

    BulkWorkers workers(list_waiting_extents(), request_.progress(activity), request_.threads);
    bool is_unshared = give_back();
    while (!waiting_.empty()) {
      std::vector<CopyJob> jobs = take_batch();
      if (jobs.empty()) fail_without_room(is_unshared);
      finish(jobs, workers);
      for (const CopyJob& job : jobs) --waiting_in_shard_[grid_.range_of(job.extent).shard];
      is_unshared = give_back();
    }
    for (size_t drive = 0; is_unshared && drive < spaces_.size(); ++drive) is_unshared = compact(drive);
    if (!is_unshared && has_anything_to_free()) return false;

    spaces_.clear();
    for (size_t drive = manifest_.drives.size(); drive-- > 0;) {
      if (stays(drive)) continue;
      files_.erase_drive(drive);
      files_.forget_drive(drive);
    }
    manifest_.settled = true;
    files_.commit();
    return true;
  }

 private:
  bool stays(size_t drive) const { return manifest_.drives[drive].bytes_per_second > 0; }
  bool removes(size_t shard) const { return request_.move && !files_.sources[shard].paths.empty(); }

  void open_drives() {
    DiskAccess& disk = files_.disk;
    std::vector<std::optional<File>> data_files = files_.begin_changes();
    spaces_.resize(manifest_.drives.size());
    devices_.resize(manifest_.drives.size());
    for (size_t drive = 0; drive < spaces_.size(); ++drive) {
      std::optional<File>& data = data_files[drive];
      if (!data) continue;
      spaces_[drive] = std::make_unique<DriveSpace>(disk, std::move(*data));
      devices_[drive] = disk.device(manifest_.drives[drive].path);
    }
    // A drive that leaves may be failing, so it is written to only if another one needs its space.
    for (size_t drive = 0; drive < spaces_.size(); ++drive) {
      if (!stays(drive) && files_.drives[drive].is_own() && files_.drives[drive].data &&
          is_staying_device(disk.device(manifest_.drives[drive].path))) {
        spaces_[drive] = std::make_unique<DriveSpace>(disk, disk.open_for_update(files_.folder_of(drive) / kDataName));
      }
    }
  }

  bool is_staying_device(uint64_t device) const {
    for (size_t drive = 0; drive < devices_.size(); ++drive) {
      if (stays(drive) && devices_[drive] == device) return true;
    }
    return false;
  }

  // Shards whose removal makes room on a drive go first, taking turns among those drives.
  std::vector<size_t> shards_in_order() const {
    std::vector<size_t> shards(files_.sources.size());
    std::iota(shards.begin(), shards.end(), 0);
    std::vector<size_t> turns(shards.size(), shards.size());
    std::map<uint64_t, size_t> next_turns;
    for (const size_t shard : shards) {
      if (!removes(shard) || files_.sources[shard].bytes_freed_by_removing() == 0) continue;
      const uint64_t device = files_.disk.device(files_.sources[shard].paths.back());
      if (is_staying_device(device)) turns[shard] = next_turns[device]++;
    }
    std::sort(shards.begin(), shards.end(),
              [&](size_t left, size_t right) { return std::pair(turns[left], left) < std::pair(turns[right], right); });
    return shards;
  }

  // Returns their bytes.
  uint64_t list_waiting_extents() {
    uint64_t bytes = 0;
    for (const size_t shard : shards_in_order()) {
      const IndexRange extents = grid_.extents_of_shard(shard);
      for (size_t extent = extents.first; extent < extents.end; ++extent) {
        const bool is_done = manifest_.homes_of(extent) == plan_.homes[extent] && plan_.takers(manifest_, extent) == 0;
        if (is_done && !(removes(shard) && files_.is_in_source(extent))) continue;
        waiting_.push_back(extent);
        ++waiting_in_shard_[shard];
        bytes += grid_.range_of(extent).size_bytes;
      }
    }
    return bytes;
  }

  uint64_t room_on(size_t drive) const {
    const uint64_t free_bytes = files_.disk.free_bytes(manifest_.drives[drive].path);
    return free_bytes - std::min(free_bytes, reserve_bytes(grid_) / 2);
  }

  // The next extents for which there is room. It passes over others only if the very first has none: later ones may
  // then make that room, but they could also use up what an earlier shard needs in order to be removed.
  std::vector<CopyJob> take_batch() {
    room_.clear();
    for (size_t drive = 0; drive < spaces_.size(); ++drive) {
      if (!stays(drive)) continue;
      room_[devices_[drive]] = room_on(drive);
    }
    std::vector<CopyJob> jobs;
    uint64_t bytes = 0;
    size_t passed_over = 0;
    size_t next = 0;
    for (; next < waiting_.size() && bytes < batch_bytes_; ++next) {
      const size_t extent = waiting_[next];
      const ShardRange range = grid_.range_of(extent);
      const ShardRange stored = plan_.packed.stored(extent, range);
      if (claim_room(plan_.takers(manifest_, extent), stored)) {
        jobs.push_back(make_job(extent, stored));
        bytes += range.size_bytes;
      } else if (next == 0 || passed_over > 0) {
        waiting_[passed_over++] = extent;
      } else {
        break;
      }
    }
    waiting_.erase(waiting_.begin() + static_cast<ptrdiff_t>(passed_over),
                   waiting_.begin() + static_cast<ptrdiff_t>(next));
    return jobs;
  }

  bool claim_room(DriveSet takers, const ShardRange& range) {
    std::map<uint64_t, uint64_t> needs;
    bool fits = true;
    for_each_drive(takers, [&](size_t drive) {
      if (spaces_[drive]->has_unreturned_gap(pages_of(range))) return;
      if ((needs[devices_[drive]] += paged_bytes(range)) <= room_[devices_[drive]]) return;
      fits = false;
      full_drive_ = drive;
    });
    if (!fits) return false;
    for (const auto& [device, bytes] : needs) room_[device] -= bytes;
    return true;
  }

  CopyJob make_job(size_t extent, const ShardRange& stored) {
    const DriveSet takers = plan_.takers(manifest_, extent);
    CopyJob job{extent, plan_.homes[extent], plan_.packed[extent]};
    job.verifies_source = removes(stored.shard) && files_.is_in_source(extent);
    require(!job.verifies_source || job.homes != 0, "a shard goes only once all of it has a home");
    for_each_drive(takers, [&](size_t drive) {
      job.writes.push_back({drive, spaces_[drive]->take(pages_of(stored))});
    });
    if (job.verifies_source || (manifest_.homes_of(extent) & ~job.homes) != 0)
      job.homes_to_verify = job.homes & ~takers;
    return job;
  }

  [[noreturn]] void fail_without_room(bool is_unshared) const {
    fail("the drive {} has no room to go on; {}, then run the same command again",
         quote_path(manifest_.drives[full_drive_].path),
         is_unshared ? "free some space there" : "stop the running model, which keeps old copies from being freed");
  }

  void finish(std::span<CopyJob> jobs, BulkWorkers& workers) {
    run_copy_jobs(jobs, files_, spaces_, workers);
    for (const CopyJob& job : jobs) {
      const auto set_page = [&](size_t drive, PageNumber page) {
        const PageNumber old_page = std::exchange(manifest_.drives[drive].pages[job.extent], page);
        if (old_page == kNoPage || old_page == page) return;
        if (spaces_[drive]) spaces_[drive]->retire({old_page, pages_of(manifest_.stored_range(job.extent))});
      };
      for_each_drive(manifest_.homes_of(job.extent) & ~job.homes, [&](size_t drive) { set_page(drive, kNoPage); });
      for (const CopyJob::Write& write : job.writes) set_page(write.drive, write.page);
      manifest_.packed.set(job.extent, job.packed_bytes);
    }
    files_.commit();
  }

  // Frees what the committed manifest no longer needs. False if a running model may still read it.
  bool give_back() {
    if (has_readers(files_.root)) return false;
    for (size_t drive = 0; drive < spaces_.size(); ++drive) {
      if (spaces_[drive]) spaces_[drive]->give_back(manifest_, drive);
    }
    for (size_t shard = 0; shard < files_.sources.size(); ++shard) {
      if (!removes(shard) || waiting_in_shard_[shard] > 0) continue;
      files_.sources[shard].file.reset();
      for (const fs::path& path : std::exchange(files_.sources[shard].paths, {})) files_.disk.remove(path);
    }
    return true;
  }

  bool has_anything_to_free() const {
    for (size_t drive = 0; drive < spaces_.size(); ++drive) {
      if (!stays(drive) || spaces_[drive]->file().size_bytes() > manifest_.bytes_on(drive)) return true;
    }
    for (size_t shard = 0; shard < files_.sources.size(); ++shard) {
      if (removes(shard)) return true;
    }
    return false;
  }

  // Where a file system has no holes, moves extents into the file's gaps, so that it can be cut short.
  bool compact(size_t drive) {
    if (!stays(drive)) return true;
    const DriveSpace& space = *spaces_[drive];
    std::vector<PageRun> gaps = space.unreturned_gaps();
    if (gaps.empty()) return true;
    const uint64_t batch_bytes = std::max(batch_bytes_, grid_.extent_bytes());
    if (!make_moves(drive, fill_gaps(extents_on(manifest_, drive), std::move(gaps), batch_bytes / kPageBytes)))
      return false;

    // Packing leaves many gaps that are shorter than an extent.
    const uint64_t file_bytes = space.end_page() * kPageBytes;
    const uint64_t gap_bytes = file_bytes - std::min(file_bytes, manifest_.bytes_on(drive));
    if (gap_bytes <= file_bytes / kToleratedGapDivisor) return true;
    const uint64_t round_bytes = std::min(batch_bytes, room_on(drive) / 2);
    if (round_bytes < std::max(grid_.extent_bytes(), batch_bytes / kLeastRoundDivisor)) {
      files_.notice(fmt::format("{} keeps {} of gaps, since its drive is too full to close them",
                                quote_path(space.file().path()), format_bytes(gap_bytes)));
      return true;
    }
    return make_moves(drive, close_gaps(extents_on(manifest_, drive), round_bytes / kPageBytes));
  }

  // False if a running model stopped it.
  bool make_moves(size_t drive, const Moves& moves) {
    uint64_t bytes = 0;
    for (const auto& round : moves) {
      for (const ExtentPages& move : round) bytes += grid_.range_of(move.extent).size_bytes;
    }
    BulkWorkers workers(bytes, request_.progress("compacting"), request_.threads);
    for (const auto& round : moves) {
      std::vector<CopyJob> jobs;
      for (const auto& [extent, pages] : round) {
        spaces_[drive]->extend_to(pages.end());
        jobs.push_back({extent,
                        manifest_.homes_of(extent),
                        manifest_.packed[extent],
                        {{drive, static_cast<PageNumber>(pages.first)}}});
      }
      finish(jobs, workers);
      if (!give_back()) return false;
    }
    return true;
  }

  PlacementFiles& files_;
  Manifest& manifest_;
  const ExtentGrid& grid_;
  const PlacementPlan& plan_;
  const PlaceRequest& request_;
  uint64_t batch_bytes_;

  std::vector<std::unique_ptr<DriveSpace>> spaces_;  // [drive]; null for one that is not written to.
  std::vector<uint64_t> devices_;                    // [drive], for those that stay.
  std::map<uint64_t, uint64_t> room_;                // By device, the bytes that this batch may still take.
  size_t full_drive_ = 0;

  std::vector<size_t> waiting_;  // Extents, in the order of their turns.
  std::vector<size_t> waiting_in_shard_;
};

}  // namespace

uint64_t reserve_bytes(const ExtentGrid& grid) {
  // Half of it holds two manifests and their successors: the model's folder may be there too.
  constexpr uint64_t kBytesPerExtent = 256;
  constexpr uint64_t kBytesPerSegment = 1024;
  return grid.size() * kBytesPerExtent + grid.segments().size() * kBytesPerSegment + grid.total_bytes() / 2000;
}

bool carry_out_plan(PlacementFiles& files, const PlacementPlan& plan, const PlaceRequest& request,
                    const std::string& activity) {
  return Mover(files, plan, request).run(activity);
}

}  // namespace millrace
