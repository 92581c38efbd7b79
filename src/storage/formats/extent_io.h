#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <condition_variable>
#include <mutex>
#include "base/file.h"
#include "base/progress.h"
#include "base/thread_pool.h"
#include "storage/formats/extent_grid.h"

// Reading extents for bulk work, which needs no scheduling: indexing, copying and verifying.
namespace millrace {

// Holds any extent's pages.
HostMemory make_extent_buffer();

// Reads the whole pages around these bytes to the start of `buffer`, and returns the bytes.
std::span<const std::byte> read_extent(const File& file, uint64_t offset, uint64_t size_bytes,
                                       const HostMemory& buffer);

// Nothing if the read fails. A copy of `packed_bytes`, if that is not 0, is first expanded in the buffer.
std::optional<uint64_t> try_checksum(const File& file, uint64_t offset, uint64_t size_bytes, const HostMemory& buffer,
                                     uint32_t packed_bytes = 0);

// Has the threads that write to one file take turns, so that it grows in order.
class WriteOrder {
 public:
  // Waits until all earlier turns, counted from 0, are taken. After give_up() it does not call `write`.
  void take_turn(size_t turn, const std::function<void()>& write);
  // For a thread that fails before its turn.
  void give_up();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t next_turn_ = 0;
  bool has_given_up_ = false;
};

// Enough reads at once for a fast SSD. They start in order, which a spinning disk needs.
inline constexpr size_t kBulkThreads = 32;

class BulkWorkers {
 public:
  // Returns the bytes of progress that it made.
  using Task = std::function<uint64_t(size_t index, const HostMemory& buffer)>;

  // The tasks of all rounds add up to `total_bytes`.
  BulkWorkers(uint64_t total_bytes, ByteProgress progress, size_t threads = kBulkThreads);

  void for_each(IndexRange indices, const Task& task);

 private:
  uint64_t total_bytes_;
  std::atomic<uint64_t> done_bytes_ = 0;
  ByteProgress progress_;
  std::vector<HostMemory> buffers_;
  ThreadPool pool_;
};

}  // namespace millrace
