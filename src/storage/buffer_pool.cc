#include "storage/buffer_pool.h"

#include <mutex>
#include <vector>

namespace millrace {

struct BufferPool::Shelf {
  size_t buffer_bytes = 0;
  std::mutex mutex;
  std::vector<std::unique_ptr<HostMemory>> free;
};

BufferPool::BufferPool(size_t buffer_bytes) : shelf_(std::make_shared<Shelf>()) { shelf_->buffer_bytes = buffer_bytes; }

size_t BufferPool::buffer_bytes() const { return shelf_->buffer_bytes; }

void BufferPool::stock(size_t count) const {
  std::vector<std::shared_ptr<HostMemory>> buffers;
  while (buffers.size() < count) buffers.emplace_back(take())->touch();
}

void BufferPool::trim(size_t count) const {
  const std::lock_guard lock(shelf_->mutex);
  if (shelf_->free.size() > count) shelf_->free.resize(count);
}

std::shared_ptr<HostMemory> BufferPool::take() const {
  std::unique_ptr<HostMemory> buffer;
  {
    const std::lock_guard lock(shelf_->mutex);
    if (!shelf_->free.empty()) {
      buffer = std::move(shelf_->free.back());
      shelf_->free.pop_back();
    }
  }
  if (!buffer) buffer = std::make_unique<HostMemory>(shelf_->buffer_bytes);
  return {buffer.release(), [shelf = shelf_](HostMemory* returned) {
            const std::lock_guard lock(shelf->mutex);
            shelf->free.emplace_back(returned);
          }};
}

}  // namespace millrace
