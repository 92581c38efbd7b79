#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/disk_access.h"
#include "storage/checkpoint/catalogue.h"

// A pack holds one layer's matrices, or the head, in another form than the shipped one. It is one file, or a part on
// each of several drives. Every part begins with the whole index, so nothing else has to know where the parts are.
namespace millrace {

// In the model's folder, a placed drive's or a mirror.
inline constexpr std::string_view kPackFolderName = "millrace.packs";
inline constexpr std::string_view kPackSuffix = ".pack";

// A pack that a model can have.
struct PackSlot {
  MatrixForm form = MatrixForm::kPacked;
  std::string file_name;
  std::vector<TensorSpec> matrices;
};

// Every matrix that is multiplied by rows. Attention reads kv_b transposed, and int8 spares the routers too.
bool may_take_form(const TensorSpec& tensor, MatrixForm form);
std::vector<PackSlot> pack_slots(const ModelConfig& config, MatrixForm form);

// What the names of a form's packs begin with.
std::string_view pack_prefix(MatrixForm form);
// "pack" or "convert-spine-int8".
std::string_view command_that_makes(MatrixForm form);

struct PackIndex {
  struct Entry {
    std::string name;
    uint64_t rows = 0;
    uint64_t columns = 0;
    uint64_t original_digest = 0;  // See originals.h.
    uint64_t original_stamp = 0;
    uint64_t size_bytes = 0;  // 0 for a matrix that stays as shipped.

    bool operator==(const Entry&) const = default;
  };
  // A matrix is cut at every multiple of `block_bytes`, and each block is padded to whole pages.
  struct Block {
    uint8_t part = 0;
    uint64_t checksum = 0;

    bool operator==(const Block&) const = default;
  };

  MatrixForm form = MatrixForm::kPacked;
  uint32_t parts = 0;
  uint64_t drives_key = 0;  // Changes with the drives over which a pack should be spread.
  uint32_t block_bytes = 0;
  uint64_t data_offset = 0;  // Of each part's first block.
  std::vector<Entry> entries;
  std::vector<Block> blocks;

  bool operator==(const PackIndex&) const = default;
};

// Room for the slot's index, whatever becomes of its matrices.
uint64_t data_offset_for(const PackSlot& slot, uint32_t block_bytes);

std::string encode_pack_index(const PackIndex& index, uint32_t part);

struct PackPart {
  PackIndex index;
  uint32_t number = 0;
};

// Fails unless the index is sound and the file has the size that it implies.
PackPart read_pack_part(const std::filesystem::path& path);

struct BlockPlace {
  uint64_t pack_offset = 0;  // Were the pack's blocks joined, padding included.
  uint64_t part_offset = 0;
  uint64_t size_bytes = 0;
};

// One for each of the index's blocks.
std::vector<BlockPlace> block_places(const PackIndex& index);

// Deletes a folder's packs whose names have this prefix, finished or not, and the folder if that leaves it empty.
// Returns the bytes freed.
uint64_t remove_pack_files(const std::filesystem::path& folder, std::string_view prefix, DiskAccess& disk);
void remove_if_empty(const std::filesystem::path& folder, DiskAccess& disk);

}  // namespace millrace
