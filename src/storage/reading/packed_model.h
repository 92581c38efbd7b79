#pragma once

#include "base/error.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// A block of a pack could not be read, or failed its checksum. The shipped matrix is still there.
class DamagedPack : public Error {
 public:
  using Error::Error;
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
