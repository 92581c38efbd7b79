#include "install/setup/file_targets.h"

#include <algorithm>

#include "base/error.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/origin.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/formats/weight_map.h"
#include "storage/inventory/difference.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kFlushBytes = 64 * kMiB;

std::optional<uint64_t> first_hole(const File& file, uint64_t offset, uint64_t end) {
  std::vector<std::byte> chunk;
  // The chunks overlap, so that no hole is cut in two.
  for (; offset < end; offset += 4 * kMiB) {
    chunk.resize(std::min(end - offset, 4 * kMiB + kPageBytes));
    file.read_at(offset, chunk);
    if (const size_t hole = find_hole(chunk); hole < chunk.size()) return offset + hole;
  }
  return std::nullopt;
}

// Whether it is the right file but for a few bytes, blank stretches or a missing end.
bool is_damaged_copy(const File& copy, const File& right) try {
  if (copy.size_bytes() > right.size_bytes()) return false;
  bool is_accident = true;
  std::vector<std::byte> own;
  std::vector<std::byte> other;
  for (uint64_t offset = 0; is_accident && offset < copy.size_bytes(); offset += own.size()) {
    own.resize(std::min(copy.size_bytes() - offset, kMaxExtentBytes));
    other.resize(own.size());
    copy.read_at(offset, own);
    right.read_at(offset, other);
    const Difference difference = own == other ? Difference() : find_difference(offset, own, other);
    is_accident = difference.is_slight() || difference.is_blank;
  }
  return is_accident;
} catch (const Error&) {
  return true;
}

}  // namespace

void replay_file(const File& file, uint64_t offset, uint64_t end, const ByteSink& sink) {
  std::vector<std::byte> chunk;
  for (; offset < end; offset += chunk.size()) {
    chunk.resize(std::min(end - offset, 4 * kMiB));
    file.read_unaligned(offset, chunk);
    if (!file.bypasses_cache()) file.drop_cached(offset, chunk.size());
    sink(chunk);
  }
}

FileTarget::FileTarget(fs::path path, uint64_t size_bytes, bool may_overwrite, DiskAccess& disk, Notice notice)
    : path_(std::move(path)),
      size_bytes_(size_bytes),
      disk_(disk),
      notice_(std::move(notice)),
      held_path_(download_path(path_)) {
  // If the file itself exists too, a download beside it is its replacement.
  const bool has_download = !is_absent(held_path_);
  if (has_download) held_bytes_ = File::open(held_path_).size_bytes();
  if (held_bytes_ > size_bytes) held_bytes_ = 0;
  if (is_absent(path_) || (has_download && may_overwrite)) return;

  const uint64_t found_bytes = open_model_file(path_).size_bytes();
  const bool is_cut_short = found_bytes < size_bytes && is_shard_name(path_.filename().native()) &&
                            !fs::is_symlink(path_) && fs::hard_link_count(path_) == 1 && !is_sound_shard(path_);
  if (found_bytes == size_bytes || is_cut_short) {
    held_path_ = path_;
    held_bytes_ = found_bytes;
  } else if (!may_overwrite) {
    fail("{} has {} bytes, and the Hub's has {}; move it away, or choose another --model-root", quote_path(path_),
         found_bytes, size_bytes);
  }
}

DownloadTarget::Stretch FileTarget::stretch_at(uint64_t offset) const {
  return offset < held_bytes_ ? Stretch{held_bytes_, true} : Stretch{size_bytes_, false};
}

void FileTarget::replay(uint64_t offset, uint64_t end, const ByteSink& sink) {
  const File file = File::open(held_path_);
  if (distrusts_holes_ && held_path_ != path_) {
    // A hole may begin just before the end.
    const std::optional<uint64_t> hole = first_hole(file, offset, std::min(held_bytes_, end + kPageBytes));
    if (hole && *hole < end) end = held_bytes_ = *hole;
  }
  replay_file(file, offset, end, sink);
}

const File& FileTarget::download() {
  if (download_) return *download_;
  if (held_path_ == path_) {
    found_bytes_ = held_bytes_;
    disk_.rename(path_, download_path(path_));
  }
  held_path_ = download_path(path_);
  download_ = held_bytes_ > 0 ? disk_.open_for_writing(held_path_) : disk_.create(held_path_);
  if (download_->size_bytes() > held_bytes_) disk_.resize(*download_, held_bytes_);
  flushed_bytes_ = held_bytes_;
  return *download_;
}

void FileTarget::write(uint64_t offset, std::span<const std::byte> bytes) {
  require(offset == held_bytes_, "a file is downloaded in order");
  disk_.write(download(), offset, bytes);
  held_bytes_ += bytes.size();
  if (held_bytes_ - flushed_bytes_ < kFlushBytes) return;
  // This starts the write-back of the new pages and drops the older ones, which would crowd out other programs'.
  download().drop_cached(flushed_bytes_ - std::min(flushed_bytes_, 4 * kFlushBytes), 0);
  flushed_bytes_ = held_bytes_;
}

void FileTarget::start_over() {
  download_.reset();
  held_path_ = download_path(path_);
  held_bytes_ = 0;
  disk_.remove(held_path_);
}

void FileTarget::forget_copy() {
  if (held_path_ == path_) return;
  if (found_bytes_) disk_.resize(download(), *found_bytes_);
  download_.reset();
  // The user's file gets its name back. Under the name of a download, a run would take it for the Hub's bytes.
  if (found_bytes_) return disk_.rename(held_path_, path_);
  notice_(fmt::format("what was there is kept as {}", quote_path(disk_.set_aside(held_path_))));
}

void FileTarget::finish(const Scan& scan) {
  if (held_path_ == path_ && held_bytes_ == size_bytes_) return;
  disk_.sync(download());
  download_.reset();
  if (!scan.is_whole()) return;
  if (!is_absent(path_) && !fs::is_symlink(path_) && !is_damaged_copy(File::open(path_), File::open(held_path_))) {
    const fs::path kept = disk_.set_aside(path_);
    notice_(fmt::format("{} may hold changes of yours, so it is kept as {}", quote_path(path_), quote_path(kept)));
  }
  disk_.rename(held_path_, path_);
}

DeltafinTarget::DeltafinTarget(const DeltafinShard& shard, DiskAccess& disk) : shard_(shard), disk_(disk) {
  for (const LooseShard::Piece& piece : shard.pieces) {
    std::error_code error;
    const uint64_t begun_bytes = std::filesystem::file_size(download_path(piece.path), error);
    if (!error) {
      held_.push_back({begun_bytes <= piece.size_bytes ? begun_bytes : 0});
    } else {
      held_.push_back(is_on_disk(piece) ? Held{piece.size_bytes, true} : Held{});
    }
  }
}

size_t DeltafinTarget::piece_at(uint64_t offset) const {
  const auto ends_before = [&](const LooseShard::Piece& piece) { return piece.end() <= offset; };
  return std::partition_point(shard_.pieces.begin(), shard_.pieces.end(), ends_before) - shard_.pieces.begin();
}

DownloadTarget::Stretch DeltafinTarget::stretch_at(uint64_t offset) const {
  if (offset < shard_.header.size()) return {shard_.header.size(), true};
  size_t index = piece_at(offset);
  if (const uint64_t end = shard_.pieces[index].offset + held_[index].size_bytes; offset < end) return {end, true};
  while (index + 1 < held_.size() && held_[index + 1].size_bytes == 0) ++index;
  return {shard_.pieces[index].end(), false};
}

void DeltafinTarget::replay(uint64_t offset, uint64_t end, const ByteSink& sink) {
  if (offset < shard_.header.size()) return sink(bytes_of(shard_.header).subspan(offset, end - offset));
  const size_t index = piece_at(offset);
  const LooseShard::Piece& piece = shard_.pieces[index];
  replay_file(File::open(held_[index].is_installed ? piece.path : download_path(piece.path)), offset - piece.offset,
              end - piece.offset, sink);
}

void DeltafinTarget::write(uint64_t offset, std::span<const std::byte> bytes) {
  for (size_t count = 0; !bytes.empty(); offset += count, bytes = bytes.subspan(count)) {
    const size_t index = piece_at(offset);
    const LooseShard::Piece& piece = shard_.pieces[index];
    const std::filesystem::path path = download_path(piece.path);
    count = std::min<uint64_t>(bytes.size(), piece.end() - offset);
    if (offset == piece.offset) create_folder(path.parent_path());
    const File file = offset == piece.offset ? disk_.create(path) : disk_.open_for_writing(path);
    disk_.write(file, offset - piece.offset, bytes.first(count));
    held_[index] = {offset + count - piece.offset};
    if (offset + count == piece.end()) file.drop_cached(0, 0);
  }
}

void DeltafinTarget::start_over() {
  for (size_t index = 0; index < held_.size(); ++index) {
    disk_.remove(download_path(shard_.pieces[index].path));
    held_[index] = {};
  }
}

void DeltafinTarget::finish(const Scan& scan) {
  for (size_t index = 0; index < held_.size(); ++index) {
    const LooseShard::Piece& piece = shard_.pieces[index];
    if (held_[index].is_installed || piece.size_bytes == 0 || piece.end() > scan.offset()) continue;
    disk_.sync(disk_.open_for_writing(download_path(piece.path)));
    disk_.rename(download_path(piece.path), piece.path);
  }
}

bool DeltafinTarget::is_unfinished() const {
  return std::any_of(held_.begin(), held_.end(), [](Held held) { return held.size_bytes > 0 && !held.is_installed; });
}

}  // namespace millrace
