#include "install/doctor/audit.h"

#include <algorithm>

#include "base/error.h"
#include "install/setup/folder_setup.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/formats/extents.h"
#include "storage/formats/locks.h"
#include "storage/inventory/difference.h"

namespace millrace {

bool is_sound(const Extent& extent, const Home& home, const HostMemory& buffer) {
  return home.file &&
         try_checksum(*home.file, home.offset, extent.size_bytes, buffer, home.packed_bytes) == extent.checksum;
}

FilePlace DamagedCopy::place() const {
  const Home& copy = extent.homes[home];
  const FilePlace plain{copy.file->path(), copy.offset};
  return copy.file->source() != nullptr ? copy.file->source()->place_of(copy.offset).value_or(plain) : plain;
}

ExtentAudit audit_ranges(const StoredModel& model, std::span<const ShardRange> ranges, const ByteProgress& progress) {
  ExtentAudit audit{.is_unchecked = std::vector<bool>(model.catalogue.shards.size())};
  std::mutex mutex;
  uint64_t total_bytes = 0;
  for (const ShardRange& range : ranges) total_bytes += range.size_bytes;
  BulkWorkers(total_bytes, progress).for_each({0, ranges.size()}, [&](size_t index, const HostMemory& buffer) {
    const ShardRange& range = ranges[index];
    for (const Extent& extent : model.map->extents_of(range)) {
      for (size_t home = 0; home < extent.homes.size(); ++home) {
        if (model.map->drives()[extent.homes[home].drive].kind > DriveKind::kLoose) continue;
        const Home& copy = extent.homes[home];
        const bool is_damaged = extent.checksum && !is_sound(extent, copy, buffer);
        // The first good read tells the witness what these bytes should be.
        if (extent.witness)
          extent.witness->see(extent.number, read_extent(*copy.file, copy.offset, extent.size_bytes, buffer));
        const std::lock_guard lock(mutex);
        if (is_damaged) audit.damage.push_back({range, extent, home});
        if (extent.checksum)
          audit.checked_bytes += extent.size_bytes;
        else
          audit.is_unchecked[range.shard] = true;
      }
    }
    return range.size_bytes;
  });
  return audit;
}

namespace {

namespace fs = std::filesystem;

bool has_size(const fs::path& path, uint64_t size_bytes) {
  std::error_code error;
  return fs::file_size(path, error) == size_bytes && !error;
}

bool passes_digest(const fs::path& path, const OriginFile& file, const ByteProgress& progress) try {
  Digester digester(remote_file(file));
  uint64_t done_bytes = 0;
  replay_file(File::open(path), 0, file.size_bytes, [&](std::span<const std::byte> bytes) {
    digester.update(bytes);
    if (progress) progress(done_bytes += bytes.size(), file.size_bytes);
  });
  return digester.matches();
} catch (const Error&) {
  return false;
}

}  // namespace

std::vector<FileFault> audit_files(const DoctorRequest& request, const fs::path& folder, const Origin& origin,
                                   const std::function<bool(const OriginFile&)>& is_audited) {
  std::vector<FileFault> faults;
  for (const OriginFile& file : origin.files) {
    if (!is_audited(file)) continue;
    const fs::path path = (is_shard_name(file.name) ? folder : metadata_folder(folder)) / file.name;
    const bool is_read = request.is_deep || !is_shard_name(file.name);
    const char* cause = is_absent(path)                    ? "is missing"
                        : !has_size(path, file.size_bytes) ? "has the wrong size"
                        : is_read && !passes_digest(path, file, request.progress("reading " + file.name))
                            ? "fails the Hub's checksum"
                            : nullptr;
    if (cause != nullptr) faults.push_back({file.name, fmt::format("{} {}", quote_path(path), cause)});
  }
  return faults;
}

void distrust_files(const fs::path& folder, Origin origin, std::span<const FileFault> faults, DiskAccess& disk) {
  const File lock = lock_for_writing(folder);
  for (OriginFile& file : origin.files) {
    for (const FileFault& fault : faults) {
      if (fault.name == file.name) file.state = std::min(file.state, OriginFile::State::kStarted);
    }
  }
  disk.replace(folder / kOriginName, encode_origin(origin));
}

std::vector<std::string> mend_headers(const DoctorRequest& request, const Origin& origin, DiskAccess& disk,
                                      const Cancellation& cancellation) {
  const fs::path& root = request.model_root;
  std::vector<std::string> mended;
  if (is_deltafin_root(root)) return mended;
  const File lock = lock_for_writing(root);
  Repository repository(origin.repository, origin.commit, {request.notice});
  for (const OriginFile& shard : origin.files) {
    if (!is_shard_name(shard.name) || shard.state != OriginFile::State::kVerified ||
        !has_size(root / shard.name, shard.size_bytes))
      continue;
    const std::string header = fetch_header(repository, remote_file(shard), cancellation);
    std::string own(header.size(), '\0');
    File::open(root / shard.name).read_at(0, std::as_writable_bytes(std::span(own)));
    // A header that parses and differs by more than a few bytes belongs to another checkpoint.
    if (!find_difference(0, bytes_of(own), bytes_of(header)).is_slight() && is_sound_shard(root / shard.name)) continue;
    // No digest covers a header alone, so the Hub has to give it twice.
    if (own == header || fetch_header(repository, remote_file(shard), cancellation) != header) continue;
    const File file = disk.open_for_writing(root / shard.name);
    disk.write(file, 0, bytes_of(header));
    disk.sync(file);
    mended.push_back(shard.name);
  }
  return mended;
}

}  // namespace millrace
