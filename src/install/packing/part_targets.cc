#include "install/packing/part_targets.h"

#include <algorithm>
#include <map>

#include "base/host_memory.h"
#include "install/packing/matrix_converter.h"
#include "install/placement/shares.h"
#include "storage/checkpoint/model_folder.h"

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

}  // namespace millrace
