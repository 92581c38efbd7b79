#include "model/recent_entries.h"

#include <cstring>

namespace millrace {
namespace {

// Drafts that are taken back must not have overwritten the window.
size_t ring_positions(RecentShape shape) { return shape.positions + kPagePositions; }

}  // namespace

uint64_t RecentShape::memory_bytes() const { return ring_positions(*this) * width * sizeof(float); }

RecentEntries::RecentEntries(Backend& backend, RecentShape shape)
    : backend_(backend), shape_(shape), ring_(backend.allocate(shape.memory_bytes())) {}

template <typename Visit>
void RecentEntries::for_each_run(size_t first_position, size_t count, Visit visit) const {
  const Rows ring = Rows::dense(ring_->address(), ring_positions(shape_), shape_.width);
  for (size_t done = 0; done < count;) {
    const size_t slot = (first_position + done) % ring.count;
    const Rows run = ring.rows(slot, std::min(count - done, ring.count - slot));
    visit(run, done);
    done += run.count;
  }
}

void RecentEntries::store(size_t first_position, Rows entries) {
  if (first_position < first_ || first_position > end_) first_ = first_position;
  end_ = first_position + entries.count;
  first_ = std::max(first_, end_ - std::min(end_, ring_positions(shape_)));
  for_each_run(first_position, entries.count,
               [&](Rows run, size_t done) { backend_.copy(entries.rows(done, run.count), run); });
}

size_t RecentEntries::count_before(size_t length) const {
  return length < first_ || length > end_ ? 0 : std::min(length - first_, shape_.positions);
}

void RecentEntries::copy_before(size_t length, size_t first_column, Rows to) const {
  for_each_run(length - to.count, to.count, [&](Rows run, size_t done) {
    backend_.copy(run.columns(first_column, to.width), to.rows(done, run.count));
  });
}

void RecentEntries::save(size_t length, std::span<std::byte> zeros) const {
  const uint64_t count = count_before(length);
  std::memcpy(zeros.data(), &count, sizeof count);
  const size_t row_bytes = shape_.width * sizeof(float);
  for_each_run(length - count, count, [&](Rows run, size_t done) {
    backend_.download(run.data, zeros.subspan(sizeof count + done * row_bytes, run.count * row_bytes));
  });
}

void RecentEntries::load(size_t length, std::span<const std::byte> bytes) {
  uint64_t count = 0;
  std::memcpy(&count, bytes.data(), sizeof count);
  end_ = length;
  first_ = length - std::min<uint64_t>({count, length, shape_.positions});
  const size_t row_bytes = shape_.width * sizeof(float);
  for_each_run(first_, end_ - first_, [&](Rows run, size_t done) {
    backend_.upload(bytes.subspan(sizeof count + done * row_bytes, run.count * row_bytes), run.data);
  });
}

}  // namespace millrace
