#include "storage/checkpoint/loose_shard.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {

LooseShard::LooseShard(std::filesystem::path name, uint64_t size_bytes, std::string head, std::vector<Piece> pieces)
    : name_(std::move(name)), size_bytes_(size_bytes), head_(std::move(head)), pieces_(std::move(pieces)) {
  std::erase_if(pieces_, [](const Piece& piece) { return piece.size_bytes == 0; });
  std::sort(pieces_.begin(), pieces_.end(), [](const Piece& a, const Piece& b) { return a.offset < b.offset; });
  run_ends_.resize(pieces_.size());
  for (size_t index = pieces_.size(); index-- > 0;) {
    const bool is_joined = index + 1 < pieces_.size() && pieces_[index + 1].offset == pieces_[index].end();
    run_ends_[index] = is_joined ? run_ends_[index + 1] : pieces_[index].end();
  }
}

std::optional<size_t> LooseShard::piece_at(uint64_t offset) const {
  const auto after = std::upper_bound(pieces_.begin(), pieces_.end(), offset,
                                      [](uint64_t at, const Piece& piece) { return at < piece.offset; });
  if (after == pieces_.begin() || offset >= std::prev(after)->end()) return std::nullopt;
  return after - pieces_.begin() - 1;
}

uint64_t LooseShard::held_end(uint64_t offset) const {
  offset = std::max<uint64_t>(offset, head_.size());
  const std::optional<size_t> piece = piece_at(offset);
  return piece ? run_ends_[*piece] : offset;
}

void LooseShard::read(uint64_t offset, std::span<std::byte> destination) const {
  for (size_t count = 0; !destination.empty(); offset += count, destination = destination.subspan(count)) {
    if (offset < head_.size()) {
      count = std::min<uint64_t>(destination.size(), head_.size() - offset);
      std::copy_n(bytes_of(head_).data() + offset, count, destination.data());
      continue;
    }
    const std::optional<size_t> index = piece_at(offset);
    if (!index) fail("{} is not downloaded beyond byte {}; run millrace setup", quote_path(name_), offset);
    const Piece& piece = pieces_[*index];
    count = std::min<uint64_t>(destination.size(), piece.end() - offset);
    const auto file = piece.file ? piece.file : std::make_shared<const File>(File::open_uncached(piece.path));
    file->read_unaligned(offset - piece.offset, destination.first(count));
  }
}

std::optional<FilePlace> LooseShard::place_of(uint64_t offset) const {
  const std::optional<size_t> index = piece_at(offset);
  if (!index) return std::nullopt;
  return FilePlace{pieces_[*index].path, offset - pieces_[*index].offset};
}

}  // namespace millrace
