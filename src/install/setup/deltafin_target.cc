#include "install/setup/deltafin_target.h"

#include <algorithm>

#include "storage/checkpoint/origin.h"

namespace millrace {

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
