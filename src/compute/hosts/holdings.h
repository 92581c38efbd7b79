// What a host has of a checkpoint, and enough about it to tell one checkpoint from another.
#pragma once

#include "compute/hosts/dealer.h"
#include "compute/hosts/message.h"
#include "storage/reading/stored_model.h"

namespace millrace {

struct Holdings {
  uint64_t trunk_mark = 0;  // Of the config and the trunk. A share has that of the installation that gave it.
  // The rest have an entry for each layer's each expert. A checksum of 0 is not known.
  std::vector<Possession> experts;
  std::vector<uint64_t> recorded_checksums;
  std::vector<uint64_t> sampled_checksums;

  // It reads all of a small model, and about 2 GB of a large one.
  static Holdings of(const StoredModel& model, std::optional<uint64_t> share_mark, const Cancellation& cancellation);
  static Holdings take_from(Received& message);
  void put_into(Message& message) const;

  // What shows that the other is of another checkpoint, or nothing.
  std::string difference_from(const Holdings& other, const MoeConfig& moe) const;
};

}  // namespace millrace
