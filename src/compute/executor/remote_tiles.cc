#include "compute/executor/remote_tiles.h"

#include <numeric>

namespace millrace {
namespace {

// It travels as its matrix's scales and patches, and then its own values.
struct TileShape {
  Matrix matrix;
  size_t first_row = 0;
  size_t rows = 0;
};

uint64_t held_size_bytes(const StoredMatrix& matrix, const TrunkTile& tile) {
  return round_up(
      round_up(matrix.tail().range.size_bytes, kWeightAlignmentBytes) + tile.rows * matrix.shape.row_bytes(),
      kPageBytes);
}

}  // namespace

std::vector<size_t> choose_holders(std::span<const StoredMatrix> wide, const TrunkLayout& layout,
                                   std::span<const uint64_t> spare_bytes) {
  std::vector<size_t> holders(layout.tiles.size());
  std::vector<uint64_t> left_bytes(spare_bytes.begin(), spare_bytes.end());
  const auto bytes_of = [&](const TrunkTile& tile) {
    return tile.is_on_host ? 0 : held_size_bytes(wide[tile.matrix], tile);
  };
  uint64_t total_bytes = 0;
  for (const TrunkTile& tile : layout.tiles) total_bytes += bytes_of(tile);
  // What is left for the drives is spread over the pass, and the holders fill up at one pace.
  EvenQuota quota(std::accumulate(left_bytes.begin(), left_bytes.end(), uint64_t{0}), total_bytes);
  for (size_t tile = 0; tile < holders.size(); ++tile) {
    const uint64_t size_bytes = bytes_of(layout.tiles[tile]);
    quota.advance(size_bytes);
    if (size_bytes == 0 || !quota.take(size_bytes)) continue;
    double best_share = 0;
    for (size_t rank = 1; rank < left_bytes.size(); ++rank) {
      const double share = ratio(left_bytes[rank], spare_bytes[rank]);
      if (left_bytes[rank] < size_bytes || share <= best_share) continue;
      best_share = share;
      holders[tile] = rank;
    }
    if (holders[tile] > 0) left_bytes[holders[tile]] -= size_bytes;
  }
  return holders;
}

RemoteTiles::RemoteTiles(HostGroup& hosts, std::span<const StoredMatrix> wide, const TrunkLayout& layout,
                         RangeReader& reader, const ByteProgress& progress)
    : hosts_(hosts) {
  std::vector<uint64_t> spare_bytes(hosts.size());
  for (size_t rank = 1; rank < hosts.size(); ++rank) spare_bytes[rank] = hosts.facts(rank).spare_memory_bytes;
  const std::vector<size_t> holders = choose_holders(wide, layout, spare_bytes);
  const auto values_of = [&](const TrunkTile& tile) { return wide[tile.matrix].values(tile.first_row, tile.rows); };
  uint64_t total_bytes = 0;
  for (size_t index = 0; index < holders.size(); ++index)
    total_bytes += holders[index] > 0 ? values_of(layout.tiles[index]).range.size_bytes : 0;

  hosts.network().begin_turn();
  for (size_t index = 0; index < holders.size(); ++index) {
    if (holders[index] == 0) continue;
    const TrunkTile& tile = layout.tiles[index];
    Message message(Topic::kHoldTile);
    message.put(TileShape{wide[tile.matrix].shape, tile.first_row, tile.rows});
    for (const NamedRange& part : {wide[tile.matrix].tail(), values_of(tile)}) {
      const std::span<std::byte> list = message.add_list<std::byte>(part.range.size_bytes);
      reader.read({&part, 1}, [&](size_t, uint64_t offset, std::span<const std::byte> bytes) {
        std::ranges::copy(bytes, list.subspan(offset).begin());
      });
    }
    hosts.network().send(holders[index], std::move(message));
    const Held held{holders[index], hosts.receive(holders[index]).take<size_t>(), values_of(tile).range.size_bytes};
    held_[key_of(tile)] = held;
    held_bytes_ += held.size_bytes;
    if (progress) progress(held_bytes_, total_bytes);
  }
}

void RemoteTiles::start(Backend& backend, std::span<const TrunkTile> tiles, Rows input) {
  awaited_.clear();
  for (const TrunkTile& tile : tiles) awaited_[held_.at(key_of(tile)).rank].push_back(tile);
  Message with_input(Topic::kMultiply);
  download_into(with_input, backend, input);
  for (const auto& [rank, own] : awaited_) {
    std::vector<size_t> numbers;
    for (const TrunkTile& tile : own) {
      const Held& held = held_.at(key_of(tile));
      numbers.push_back(held.number);
      hosts_.count_trunk(rank, held.size_bytes);
    }
    hosts_.send(rank, std::move(Message(with_input).put_list(numbers)));
  }
}

void RemoteTiles::finish(Backend& backend, Rows output) {
  while (!awaited_.empty()) {
    Received answer = hosts_.receive(awaited_.begin()->first);
    for (const TrunkTile& tile : awaited_.at(answer.from))
      upload_rows(backend, answer.take_list<float>(), output.columns(tile.first_row, tile.rows));
    awaited_.erase(answer.from);
  }
}

size_t HeldTiles::hold(Received& tile) {
  const auto [whole, first_row, rows] = tile.take<TileShape>();
  const std::span<const std::byte> tail = tile.take_list<std::byte>();
  const std::span<const std::byte> values = tile.take_list<std::byte>();
  const size_t values_offset = round_up(tail.size(), kWeightAlignmentBytes);
  HostMemory memory(values_offset + values.size());
  std::ranges::copy(tail, memory.data());
  std::ranges::copy(values, memory.data() + values_offset);
  size_bytes_ += round_up(memory.size_bytes(), kPageBytes);
  const Matrix weights = tile_matrix(whole, {0, first_row, rows}, memory.data() + values_offset, memory.data());
  tiles_.emplace_back(weights, std::move(memory));
  return tiles_.size() - 1;
}

Message HeldTiles::multiply(Backend& cpu, Received& question) const {
  const std::span<const float> input = question.take_list<float>();
  Message answer(Topic::kAnswer);
  for (const size_t number : question.take_list<size_t>()) {
    const Matrix& weights = tiles_.at(number).first;
    const size_t rows = input.size() / weights.columns;
    cpu.multiply(weights, Rows::dense(const_cast<float*>(input.data()), rows, weights.columns),
                 Rows::dense(answer.add_list<float>(rows * weights.rows).data(), rows, weights.rows));
  }
  return answer;
}

}  // namespace millrace
