#pragma once

#include <memory>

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

}  // namespace millrace
