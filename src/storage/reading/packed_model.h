// Finding the trunk's packs, checking that they are of the shipped matrices, and reading them in their place.
#pragma once

#include <memory>
#include <optional>

#include "base/error.h"
#include "storage/formats/pack_file.h"
#include "storage/reading/range_reader.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// The shipped matrices that packs are made from, and what tells whether they are still the same.
//
// A matrix's digest is the checksum of its extents' checksums, so a placement knows it without reading. Its stamp is
// the checksum of its shard's size and time of change and of its own first bytes, and vouches for shards in place.
class Originals {
 public:
  // `model` has no packs. Both must outlive this.
  Originals(const StoredModel& model, const Cancellation& cancellation, Notice notice);
  ~Originals();

  // Gives the sink the matrix's bytes, in order, and returns its digest.
  uint64_t read(const std::string& name, const std::function<void(std::span<const std::byte>)>& sink);
  uint64_t stamp_of(const std::string& name) const;

  enum class Likeness : uint8_t { kSame, kOther, kMustBeRead };
  Likeness compare(const PackIndex::Entry& entry) const;

 private:
  struct Reader;

  const StoredModel& model_;
  const Cancellation& cancellation_;
  Notice notice_;
  std::unique_ptr<Reader> reader_;  // Made at its first use, which most runs never come to.
};

// A pack with all its parts, for a model of these shapes.
struct Pack {
  struct Copy {
    size_t folder = 0;  // Index into StoredModel::pack_folders.
    std::shared_ptr<const File> file;
  };

  PackIndex index;
  std::vector<std::vector<Copy>> parts;  // Each has one copy at least.
  bool must_be_compared = false;         // Only reading the originals can tell whether it is stale.

  const std::filesystem::path& path() const { return parts.front().front().file->path(); }
};

struct PackFinding {
  std::optional<Pack> pack;
  std::string fault;  // Why files that exist give no pack, without a remedy.
};

// Reads indexes, and no blocks.
PackFinding find_pack(const PackSlot& slot, std::span<const PackFolder> folders, const Originals& originals);

// Reads the originals. Returns the fault if the pack is stale, or else nothing. `on_bytes` is told each step's size.
std::string compare_with_originals(const Pack& pack, Originals& originals,
                                   const std::function<void(uint64_t)>& on_bytes);

// The first fault, and how many more there are.
std::string summarize_faults(std::span<const std::string> faults);

// A block of a pack could not be read, or failed its checksum. The shipped matrix is still there.
class DamagedPack : public ReadError {
 public:
  using ReadError::ReadError;
};

// The same model, with each sound pack of this form as a further shard that takes its matrices' place. Packed BF16 may
// be missing, stale or damaged, which is a notice. With int8 that is an error, since the output would depend on it.
StoredModel with_packs(StoredModel shipped, MatrixForm form, const Notice& notice, const Cancellation& cancellation,
                       const ByteProgress& progress);

// kInt8 if any matrix is, or else kPacked if any is.
MatrixForm trunk_form(const Catalogue& catalogue);

// "trunk", "packed trunk" or "inexact int8 trunk".
std::string_view describe_trunk(const Catalogue& catalogue);

// "bf16", "packed" or "int8".
std::string_view name_of(MatrixForm form);

}  // namespace millrace
