#include "storage/checkpoint/deltafin.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "storage/checkpoint/json_numbers.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/safetensors.h"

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

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view kInventory = "k3-meta/tensor_inventory_offsets.json";
constexpr std::string_view kTensorFolder = "k3-resident/tensors";
constexpr std::string_view kExpertFolder = "k3-experts";
constexpr uint64_t kMaxInventoryBytes = kGiB;
constexpr uint64_t kMaxShardBytes = uint64_t{1} << 60;

std::string expert_file_name(size_t layer, size_t expert) { return fmt::format("L{}-E{}.bin", layer, expert); }

[[noreturn]] void fail_damaged(const fs::path& root, std::string_view cause) {
  fail("{} is damaged: {}; have Deltafin's setup write it again", quote_path(root / kInventory), cause);
}

struct ListedShard {
  uint64_t header_bytes = 0;          // With the length field.
  std::vector<StoredTensor> tensors;  // Their offsets count from the header's end.
};

void add_entry(const fs::path& root, const std::string& name, const Json& entry,
               std::map<std::string, ListedShard>& shards) {
  const auto shard_name = entry.at("shard").get<std::string>();
  const uint64_t json_bytes = whole_number_in(entry.at("hlen"));
  const uint64_t begin = whole_number_in(entry.at("offsets").at(0));
  const uint64_t end = whole_number_in(entry.at("offsets").at(1));
  if (!is_plain_name(name) || !is_shard_name(shard_name) || json_bytes > kMaxHeaderBytes || begin > end ||
      end > kMaxShardBytes) {
    fail_damaged(root, fmt::format("its entry {} is invalid", quote(name)));
  }
  ListedShard& shard = shards[shard_name];
  shard.header_bytes = sizeof(uint64_t) + json_bytes;
  std::vector<size_t> shape;
  for (const Json& extent : entry.at("shape").get_ref<const Json::array_t&>()) shape.push_back(whole_number_in(extent));
  shard.tensors.push_back({name, entry.at("dtype"), std::move(shape), begin, end - begin});
}

// Each entry is dropped once it is taken: the whole tree of the release's would need most of a gigabyte.
std::map<std::string, ListedShard> list_shards(const fs::path& root) try {
  constexpr int kMaxDepth = 8;
  std::map<std::string, ListedShard> shards;
  std::string name;
  const auto take = [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth > kMaxDepth) fail_damaged(root, "it is nested too deeply");
    if (depth != 1) return true;
    if (event == Json::parse_event_t::key) name = value.get<std::string>();
    if (event != Json::parse_event_t::object_end) return true;
    add_entry(root, name, value, shards);
    return false;
  };
  const Json rest = Json::parse(read_text_file(root / kInventory, kMaxInventoryBytes), take);
  if (shards.empty() || !rest.is_object()) fail_damaged(root, "it lists no tensors");
  return shards;
} catch (const Json::exception&) {
  fail_damaged(root, "it is not a JSON object of tensors");
}

std::string make_header(const fs::path& root, const ListedShard& shard) {
  const uint64_t json_bytes = shard.header_bytes - sizeof(uint64_t);
  std::string header(reinterpret_cast<const char*>(&json_bytes), sizeof json_bytes);
  char separator = '{';
  for (const StoredTensor& tensor : shard.tensors) {
    std::string shape = format_shape(tensor.shape);
    std::erase(shape, ' ');
    header += fmt::format(R"({}{}:{{"dtype":{},"shape":{},"data_offsets":[{},{}]}})", std::exchange(separator, ','),
                          Json(tensor.name).dump(), Json(tensor.dtype).dump(), shape, tensor.offset,
                          tensor.offset + tensor.size_bytes);
  }
  header += '}';
  if (header.size() > shard.header_bytes) fail_damaged(root, "a shard's tensors do not fit its header length");
  header.resize(shard.header_bytes, ' ');
  header.shrink_to_fit();
  return header;
}

DeltafinShard describe(const fs::path& root, ListedShard listed) {
  std::sort(listed.tensors.begin(), listed.tensors.end(),
            [](const StoredTensor& a, const StoredTensor& b) { return a.offset < b.offset; });
  DeltafinShard shard{listed.header_bytes, make_header(root, listed)};
  std::string last_file;
  for (const StoredTensor& tensor : listed.tensors) {
    const uint64_t offset = listed.header_bytes + tensor.offset;
    if (offset != shard.size_bytes) fail_damaged(root, fmt::format("{} does not follow a tensor", quote(tensor.name)));
    const std::optional<ExpertTensorName> expert = parse_expert_tensor_name(tensor.name);
    std::string file = expert ? fmt::format("{}/{}", kExpertFolder, expert_file_name(expert->layer, expert->expert))
                              : fmt::format("{}/{}", kTensorFolder, tensor.name);
    if (file != last_file) shard.pieces.push_back({offset, 0, root / file});
    shard.pieces.back().size_bytes += tensor.size_bytes;
    shard.size_bytes += tensor.size_bytes;
    last_file = std::move(file);
  }
  return shard;
}

}  // namespace

bool is_deltafin_root(const fs::path& root) { return !is_absent(root / kInventory); }

std::map<std::string, DeltafinShard> read_deltafin_inventory(const fs::path& root) {
  std::map<std::string, DeltafinShard> shards;
  for (auto& [name, listed] : list_shards(root)) shards.emplace(name, describe(root, std::move(listed)));
  return shards;
}

bool is_on_disk(const LooseShard::Piece& piece) {
  std::error_code error;
  return fs::file_size(piece.path, error) == piece.size_bytes && !error;
}

std::vector<std::vector<LooseShard::Piece>> find_loose_experts(const fs::path& folder, const Catalogue& catalogue) {
  const fs::path parent = is_absent(folder / kExpertFolder) ? folder : folder / kExpertFolder;
  const std::vector<std::string> names = list_folder(parent);
  std::vector<std::vector<LooseShard::Piece>> pieces(catalogue.shards.size());
  for (size_t layer = 0; layer < catalogue.experts.size(); ++layer) {
    for (size_t expert = 0; expert < catalogue.experts[layer].size(); ++expert) {
      const std::string name = expert_file_name(layer, expert);
      if (!std::binary_search(names.begin(), names.end(), name)) continue;
      const ShardRange& range = catalogue.experts[layer][expert];
      LooseShard::Piece piece{range.offset, range.size_bytes, parent / name};
      if (is_on_disk(piece)) pieces[range.shard].push_back(std::move(piece));
    }
  }
  return pieces;
}

}  // namespace millrace
