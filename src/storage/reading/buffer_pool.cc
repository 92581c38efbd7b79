#include "storage/reading/buffer_pool.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/system.h"
#include "base/threads.h"
#include "base/units.h"

namespace millrace {

struct BufferPool::Shelf {
  size_t buffer_bytes = 0;
  std::mutex mutex;
  std::vector<std::unique_ptr<HostMemory>> free;
  size_t held = 0;
};

BufferPool::BufferPool(size_t buffer_bytes) : shelf_(std::make_shared<Shelf>()) { shelf_->buffer_bytes = buffer_bytes; }

size_t BufferPool::buffer_bytes() const { return shelf_->buffer_bytes; }

void BufferPool::stock(size_t count, const Preparation& prepare) const {
  // One core zeroes fresh pages at a few gigabytes a second, and a cache can have hundreds.
  constexpr uint64_t kBytesPerThread = 64 * kMiB;
  ThreadPool threads(std::clamp<uint64_t>(count * buffer_bytes() / kBytesPerThread, 1, usable_cores()));
  std::vector<std::shared_ptr<HostMemory>> buffers;
  while (buffers.size() < count) {
    const size_t first = buffers.size();
    while (buffers.size() < std::min(count, first + 4 * threads.size())) buffers.push_back(take());
    const auto round = std::span(buffers).subspan(first);
    threads.for_each(round.size(), [&](size_t index, size_t /*worker*/) {
      if (!round[index]->is_pinned()) round[index]->touch();
    });
    for (size_t index = 0; prepare && index < round.size(); ++index) prepare(*round[index]);
  }
}

void BufferPool::trim(size_t count) const {
  const std::lock_guard lock(shelf_->mutex);
  shelf_->free.resize(std::min(shelf_->free.size(), count - std::min(count, shelf_->held)));
}

std::shared_ptr<HostMemory> BufferPool::take() const {
  std::unique_lock lock(shelf_->mutex);
  std::unique_ptr<HostMemory> buffer;
  if (shelf_->free.empty()) {
    buffer = std::make_unique<HostMemory>(shelf_->buffer_bytes);
  } else {
    buffer = std::move(shelf_->free.back());
    shelf_->free.pop_back();
  }
  ++shelf_->held;
  lock.unlock();
  return {buffer.release(), [shelf = shelf_](HostMemory* returned) {
            const std::lock_guard returning(shelf->mutex);
            --shelf->held;
            shelf->free.emplace_back(returned);
          }};
}

}  // namespace millrace
