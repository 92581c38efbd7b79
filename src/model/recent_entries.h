#pragma once

#include "compute/backend.h"

namespace millrace {

struct RecentShape {
  size_t positions = 0;
  size_t width = 0;  // 0 if a sequence keeps none.

  // What a RecentEntries takes of the backend's memory, and when it is saved.
  uint64_t memory_bytes() const;
  size_t saved_bytes() const { return width > 0 ? sizeof(uint64_t) + positions * width * sizeof(float) : 0; }
};

// The entries of a sequence's last positions, for a drafter with a sliding window. After the sequence has gone far
// back, some or all are lacking. That makes drafts worse for a while, and changes no token.
class RecentEntries {
 public:
  RecentEntries(Backend& backend, RecentShape shape);

  void store(size_t first_position, Rows entries);
  // How many of the positions just before `length` it has.
  size_t count_before(size_t length) const;
  // Fills `to` with some columns of the last of those.
  void copy_before(size_t length, size_t first_column, Rows to) const;

  // Both take saved_bytes(). Nothing of a later position is saved.
  void save(size_t length, std::span<std::byte> zeros) const;
  void load(size_t length, std::span<const std::byte> bytes);

 private:
  // Calls visit(rows of the ring, how many positions came before them) for these positions.
  template <typename Visit>
  void for_each_run(size_t first_position, size_t count, Visit visit) const;

  Backend& backend_;
  RecentShape shape_;
  std::unique_ptr<Buffer> ring_;
  size_t first_ = 0;
  size_t end_ = 0;
};

}  // namespace millrace
