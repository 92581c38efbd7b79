#include "install/packing/pack_writer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/checksum.h"
#include "base/host_memory.h"
#include "install/packing/pack_trunk.h"
#include "install/placement/planner.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/extents.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Too slow to get a share, unless the placed drives are full.
constexpr double kLastResortBytesPerSecond = 1e-6;

// One for each folder. Folders on one file system share its room.
std::vector<double> measure_room(std::span<const PackFolder> folders, std::span<const PackSlot> slots,
                                 DiskAccess& disk) {
  struct FileSystem {
    uint64_t room_bytes = 0;
    double bytes_per_second = 0;
  };
  std::map<uint64_t, FileSystem> systems;
  const auto system_of = [&](const PackFolder& folder) -> FileSystem& {
    const fs::path existing = is_absent(folder.path) ? folder.path.parent_path() : folder.path;
    return systems.try_emplace(disk.device(existing), FileSystem{disk.free_bytes(existing)}).first->second;
  };
  for (const PackFolder& folder : folders) {
    FileSystem& system = system_of(folder);
    system.bytes_per_second += folder.bytes_per_second;
    for (const fs::path& path : paths_of(slots, folder)) system.room_bytes += bytes_freed_by_removing(path);
  }
  std::vector<double> room;
  for (const PackFolder& folder : folders) {
    const FileSystem& system = system_of(folder);
    const double share = system.bytes_per_second > 0 ? folder.bytes_per_second / system.bytes_per_second : 1;
    room.push_back(share * static_cast<double>(system.room_bytes));
  }
  return room;
}

}  // namespace

std::vector<PartTarget> choose_part_targets(std::span<const PackFolder> folders, std::span<const PackSlot> slots,
                                            uint32_t block_bytes, DiskAccess& disk) {
  double data_bytes = 0;
  double margin_bytes = 0;  // On each drive, for the indexes and for rounding to blocks.
  for (const PackSlot& slot : slots) {
    margin_bytes += static_cast<double>(data_offset_for(slot, block_bytes) + block_bytes);
    for (const TensorSpec& matrix : slot.matrices) {
      const uint64_t size_bytes = most_converted_bytes(slot.form, matrix.shape[0], matrix.shape[1]);
      data_bytes += static_cast<double>(round_up(size_bytes, kPageBytes));
    }
  }
  const std::vector<double> room = measure_room(folders, slots, disk);
  std::vector<Claim> claims;
  double all_room = 0;
  double usable_room = 0;
  for (size_t folder = 0; folder < folders.size(); ++folder) {
    claims.push_back({std::max(folders[folder].bytes_per_second, kLastResortBytesPerSecond), 0,
                      std::max(0.0, room[folder] - margin_bytes)});
    all_room += room[folder];
    usable_room += claims.back().most;
  }
  if (usable_room < data_bytes) {
    fail("the packs need up to {}, but {} {} free; free some space",
         format_bytes(static_cast<uint64_t>(data_bytes + std::max(margin_bytes, all_room - usable_room))),
         folders.size() > 1 ? "the model's drives have" : quote_path(folders.front().path.parent_path()) + " has",
         format_bytes(static_cast<uint64_t>(all_room)));
  }
  const std::vector<double> shares = divide_within_bounds(data_bytes, claims);
  std::vector<PartTarget> targets;
  for (size_t folder = 0; folder < folders.size(); ++folder) {
    if (shares[folder] >= 1) targets.push_back({folders[folder].path, shares[folder]});
  }
  if (targets.empty()) targets.push_back({folders.front().path, 1});
  return targets;
}

std::vector<fs::path> paths_of(std::span<const PackSlot> slots, const PackFolder& folder) {
  std::vector<fs::path> paths;
  for (const PackSlot& slot : slots) {
    paths.push_back(folder.path / slot.file_name);
    paths.push_back(partial_path(paths.back()));
  }
  return paths;
}

namespace {

bool reads_back_as(const std::filesystem::path& path, const PackIndex& index, size_t part) try {
  return read_pack_part(path).index == index &&
         has_sound_blocks(index, part, File::open_uncached(path), [](uint64_t) {});
} catch (const Error&) {
  return false;
}

}  // namespace

PackWriter::PackWriter(const PackSlot& slot, std::span<const PartTarget> targets, uint64_t drives_key,
                       uint32_t block_bytes, DiskAccess& disk)
    : disk_(disk),
      index_{slot.form, static_cast<uint32_t>(targets.size()), drives_key, block_bytes,
             data_offset_for(slot, block_bytes)} {
  for (const PartTarget& target : targets) parts_.push_back({target.folder / slot.file_name, target.share});
}

PendingFile& PackWriter::file_of(Part& part) {
  if (!part.file) {
    disk_.create_folder(part.path.parent_path());
    part.file = std::make_unique<PendingFile>(disk_, part.path);
  }
  return *part.file;
}

void PackWriter::append(std::span<const std::byte> bytes) {
  matrix_bytes_ += bytes.size();
  while (!bytes.empty()) {
    const auto taken = bytes.first(std::min(bytes.size(), index_.block_bytes - block_.size()));
    block_.insert(block_.end(), taken.begin(), taken.end());
    bytes = bytes.subspan(taken.size());
    if (block_.size() == index_.block_bytes) write_block();
  }
}

// Each block goes to the drive that would be halfway through it first. Any long range then loads the drives evenly,
// and rounding favours none.
void PackWriter::write_block() {
  const uint64_t checksum = checksum_of(block_);
  block_.resize(round_up(block_.size(), kPageBytes));
  const auto halfway_time = [&](const Part& part) { return ratio(part.data_bytes + block_.size() / 2, part.share); };
  const auto part = std::min_element(parts_.begin(), parts_.end(),
                                     [&](const Part& a, const Part& b) { return halfway_time(a) < halfway_time(b); });
  file_of(*part).write(index_.data_offset + part->data_bytes, block_);
  part->data_bytes += block_.size();
  index_.blocks.push_back({static_cast<uint8_t>(part - parts_.begin()), checksum});
  block_.clear();
}

void PackWriter::end_matrix(PackIndex::Entry entry, bool keeps_bytes) {
  if (keeps_bytes) {
    if (!block_.empty()) write_block();
    for (Part& part : parts_) part.kept_bytes = part.data_bytes;
    kept_blocks_ = index_.blocks.size();
  } else {
    block_.clear();
    for (Part& part : parts_) part.data_bytes = part.kept_bytes;
    index_.blocks.resize(kept_blocks_);
  }
  entry.size_bytes = keeps_bytes ? matrix_bytes_ : 0;
  matrix_bytes_ = 0;
  index_.entries.push_back(std::move(entry));
}

PackIndex PackWriter::finish() {
  for (uint32_t number = 0; number < parts_.size(); ++number) {
    const File& file = file_of(parts_[number]).file();
    disk_.write(file, 0, bytes_of(encode_pack_index(index_, number)));
    disk_.resize(file, index_.data_offset + parts_[number].data_bytes);
    disk_.sync(file);
    if (!reads_back_as(file.path(), index_, number))
      fail("{} reads back wrong after writing; check the drive and its cable", quote_path(file.path()));
  }
  for (const Part& part : parts_) part.file->publish();
  return index_;
}

bool has_sound_blocks(const PackIndex& index, size_t part, const File& file,
                      const std::function<void(uint64_t)>& on_bytes) {
  const std::vector<BlockPlace> places = block_places(index);
  std::atomic<bool> is_sound = true;
  uint64_t told_bytes = 0;
  const auto tell = [&](uint64_t done_bytes, uint64_t) {
    on_bytes(done_bytes - std::exchange(told_bytes, done_bytes));
  };
  BulkWorkers workers(0, tell, std::min(kBulkThreads, 1 + places.size() / 16));
  workers.for_each({0, places.size()}, [&](size_t block, const HostMemory& buffer) -> uint64_t {
    if (index.blocks[block].part != part) return 0;
    const BlockPlace& place = places[block];
    if (try_checksum(file, place.part_offset, place.size_bytes, buffer) != index.blocks[block].checksum)
      is_sound = false;
    return place.size_bytes;
  });
  return is_sound;
}

}  // namespace millrace
