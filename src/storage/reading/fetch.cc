#include "storage/reading/fetch.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {

bool Fetch::Piece::is_under_way() const {
  return std::any_of(tries.begin(), tries.end(), [](const Tries& home) { return home.under_way; });
}

Fetch::Fetch(const ShardRange& wanted_range, std::string weight_name, std::vector<Extent> extents, BufferPool pool,
             Priority first_priority, const std::optional<InPlaceMemory>& in_place)
    : range(wanted_range),
      name(std::move(weight_name)),
      priority(first_priority),
      buffers(std::move(pool)),
      buffer(in_place ? in_place->memory : buffers.take()),
      in_place_offset(in_place ? std::optional(in_place->offset) : std::nullopt),
      missing(extents.size()) {
  pieces.reserve(extents.size());
  for (Extent& extent : extents) {
    std::vector<Tries> tries(extent.homes.size());
    pieces.push_back({std::move(extent), std::move(tries)});
  }
  require(!pieces.empty() && buffer_offset(pieces.back()) + pieces.back().buffer_bytes() <= buffer->size_bytes(),
          "a range fits its buffer");
}

size_t Fetch::buffer_offset(const Piece& piece) const {
  return in_place_offset.value_or(0) + round_down(piece.extent.shard_offset, kPageBytes) -
         round_down(pieces.front().extent.shard_offset, kPageBytes);
}

Landed Fetch::assemble() {
  const std::shared_ptr<HostMemory> first_buffer = buffer;
  const std::byte* first_start = buffer->data() + in_place_offset.value_or(0);
  if (std::any_of(pieces.begin(), pieces.end(), [](const Piece& piece) { return piece.buffer_in_use; })) {
    buffer = buffers.take();
    in_place_offset.reset();
  }
  for (Piece& piece : pieces) {
    const std::byte* source = piece.landed_aside ? piece.landed_aside->data()
                                                 : first_start + (buffer_offset(piece) - in_place_offset.value_or(0));
    std::byte* destination = buffer->data() + buffer_offset(piece);
    if (source != destination) std::copy_n(source, piece.buffer_bytes(), destination);
    piece.landed_aside.reset();
    piece.buffer_in_use = false;
  }
  const uint64_t offset =
      in_place_offset.value_or(0) + range.offset - round_down(pieces.front().extent.shard_offset, kPageBytes);
  return {buffer, buffer->bytes().subspan(offset, range.size_bytes)};
}

}  // namespace millrace
