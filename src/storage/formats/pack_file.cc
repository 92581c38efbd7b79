#include "storage/formats/pack_file.h"

#include <algorithm>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/record.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/manifest.h"
#include "storage/formats/weight_map.h"

namespace millrace {
namespace {

constexpr RecordFormat kPackFormat = {"MILLPACK", 1, "make it again"};
constexpr size_t kEntryBytes = 44;  // Without its name's letters.
constexpr size_t kBlockEntryBytes = 9;
constexpr size_t kFixedBytes = kRecordHeadBytes + 41;

uint64_t record_bytes(uint64_t entries, uint64_t name_bytes, uint64_t blocks) {
  return kFixedBytes + entries * kEntryBytes + name_bytes + blocks * kBlockEntryBytes;
}

PackPart take_part(RecordReader& reader) {
  PackPart part;
  PackIndex& index = part.index;
  reader.take<uint32_t>();
  part.number = reader.take<uint16_t>();
  index.parts = reader.take<uint16_t>();
  index.form = static_cast<MatrixForm>(reader.take<uint8_t>());
  index.drives_key = reader.take<uint64_t>();
  index.block_bytes = reader.take<uint32_t>();
  index.data_offset = uint64_t{reader.take<uint32_t>()} * kPageBytes;
  reader.check(part.number < index.parts && index.parts <= kMaxRecordedDrives + 1 &&
               std::has_single_bit(index.block_bytes) && index.block_bytes >= kPageBytes &&
               index.block_bytes <= kMaxExtentBytes);

  uint64_t blocks = 0;
  index.entries.resize(reader.take_count(kEntryBytes));
  for (PackIndex::Entry& entry : index.entries) {
    entry = {reader.take_text(),      reader.take<uint64_t>(), reader.take<uint64_t>(),
             reader.take<uint64_t>(), reader.take<uint64_t>(), reader.take<uint64_t>()};
    reader.check(entry.rows <= kMaxVocabSize && entry.columns <= kMaxWidth &&
                 entry.size_bytes < 2 * entry.rows * entry.columns);
    blocks += divide_up(entry.size_bytes, index.block_bytes);
  }
  reader.check(reader.take_count(kBlockEntryBytes) == blocks);
  index.blocks.resize(blocks);
  for (PackIndex::Block& block : index.blocks) {
    block = {reader.take<uint8_t>(), reader.take<uint64_t>()};
    reader.check(block.part < index.parts);
  }
  reader.check_end();
  return part;
}

}  // namespace

bool may_take_form(const TensorSpec& tensor, MatrixForm form) {
  return tensor.role == TensorRole::kMatrix && !tensor.name.ends_with(".kv_b_proj.weight") &&
         !(form == MatrixForm::kInt8 && tensor.name.ends_with(".gate.weight"));
}

std::vector<PackSlot> pack_slots(const ModelConfig& config, MatrixForm form) {
  std::vector<PackSlot> slots;
  const auto add = [&](const std::string& name, std::vector<TensorSpec> tensors) {
    std::erase_if(tensors, [form](const TensorSpec& tensor) { return !may_take_form(tensor, form); });
    slots.push_back({form, fmt::format("{}{}{}", pack_prefix(form), name, kPackSuffix), tensors});
  };
  for (size_t layer = 0; layer < config.layers(); ++layer)
    add(fmt::format("layer-{:03}", layer), layer_tensors(config, layer));
  add("head", outer_tensors(config));
  return slots;
}

std::string_view pack_prefix(MatrixForm form) { return form == MatrixForm::kInt8 ? "int8-" : "bf16-"; }

std::string_view command_that_makes(MatrixForm form) {
  return form == MatrixForm::kInt8 ? "convert-spine-int8" : "pack";
}

uint64_t data_offset_for(const PackSlot& slot, uint32_t block_bytes) {
  uint64_t name_bytes = 0;
  uint64_t blocks = 0;
  for (const TensorSpec& matrix : slot.matrices) {
    name_bytes += matrix.name.size();
    blocks += divide_up(matrix.size_bytes(), block_bytes);
  }
  return round_up(record_bytes(slot.matrices.size(), name_bytes, blocks), kPageBytes);
}

std::string encode_pack_index(const PackIndex& index, uint32_t part) {
  uint64_t name_bytes = 0;
  for (const PackIndex::Entry& entry : index.entries) name_bytes += entry.name.size();
  const uint64_t size_bytes = record_bytes(index.entries.size(), name_bytes, index.blocks.size());
  RecordWriter writer(kPackFormat);
  writer.put<uint32_t>(size_bytes);
  writer.put<uint16_t>(part);
  writer.put<uint16_t>(index.parts);
  writer.put<uint8_t>(static_cast<uint8_t>(index.form));
  writer.put<uint64_t>(index.drives_key);
  writer.put<uint32_t>(index.block_bytes);
  writer.put<uint32_t>(index.data_offset / kPageBytes);
  writer.put<uint32_t>(index.entries.size());
  for (const PackIndex::Entry& entry : index.entries) {
    writer.put_text(entry.name);
    for (const uint64_t word :
         {entry.rows, entry.columns, entry.original_digest, entry.original_stamp, entry.size_bytes}) {
      writer.put<uint64_t>(word);
    }
  }
  writer.put<uint32_t>(index.blocks.size());
  for (const PackIndex::Block& block : index.blocks) {
    writer.put<uint8_t>(block.part);
    writer.put<uint64_t>(block.checksum);
  }
  std::string record = std::move(writer).seal();
  require(record.size() == size_bytes && size_bytes <= index.data_offset, "an index fits before the blocks");
  return record;
}

PackPart read_pack_part(const std::filesystem::path& path) {
  const File file = File::open(path);
  uint32_t size_bytes = 0;
  if (file.size_bytes() >= kFixedBytes)
    file.read_at(kRecordHeadBytes, std::as_writable_bytes(std::span(&size_bytes, 1)));
  // A later version's field may mean something else, and the reader should get to say so.
  RecordReader reader(file, std::min<uint64_t>(std::max<uint64_t>(size_bytes, kFixedBytes), file.size_bytes()),
                      kPackFormat);
  PackPart part = take_part(reader);
  uint64_t end = part.index.data_offset;
  const std::vector<BlockPlace> places = block_places(part.index);
  for (size_t block = 0; block < places.size(); ++block) {
    if (part.index.blocks[block].part == part.number) end += round_up(places[block].size_bytes, kPageBytes);
  }
  if (file.size_bytes() != end)
    fail("{} is damaged: it has {} bytes, not {}; {}", quote_path(path), file.size_bytes(), end, kPackFormat.remedy);
  return part;
}

std::vector<BlockPlace> block_places(const PackIndex& index) {
  std::vector<BlockPlace> places;
  places.reserve(index.blocks.size());
  std::vector<uint64_t> part_ends(index.parts, index.data_offset);
  uint64_t pack_end = 0;
  for (const PackIndex::Entry& entry : index.entries) {
    for (uint64_t offset = 0; offset < entry.size_bytes; offset += index.block_bytes) {
      const uint64_t size_bytes = std::min<uint64_t>(index.block_bytes, entry.size_bytes - offset);
      uint64_t& part_end = part_ends[index.blocks[places.size()].part];
      places.push_back({pack_end, part_end, size_bytes});
      pack_end += round_up(size_bytes, kPageBytes);
      part_end += round_up(size_bytes, kPageBytes);
    }
  }
  return places;
}

uint64_t remove_pack_files(const std::filesystem::path& folder, std::string_view prefix, DiskAccess& disk) {
  if (is_absent(folder)) return 0;
  uint64_t freed_bytes = 0;
  for (const std::string& name : list_folder(folder)) {
    const bool is_pack = name.ends_with(kPackSuffix) || name.ends_with(partial_path(kPackSuffix).native());
    if (!is_pack || !name.starts_with(prefix)) continue;
    freed_bytes += bytes_freed_by_removing(folder / name);
    disk.remove(folder / name);
  }
  remove_if_empty(folder, disk);
  return freed_bytes;
}

void remove_if_empty(const std::filesystem::path& folder, DiskAccess& disk) {
  // A link is the user's choice of where packs go.
  if (!is_absent(folder) && !std::filesystem::is_symlink(folder) && list_folder(folder).empty()) disk.remove(folder);
}

}  // namespace millrace
