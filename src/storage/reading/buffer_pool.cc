#include "storage/reading/buffer_pool.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/system.h"
#include "base/threads.h"
#include "base/units.h"

namespace millrace {

namespace {

// Dropped reads keep their buffers for a moment, which should not cost a slab in every pass.
constexpr size_t kLingeringBuffers = 4;

}  // namespace

struct BufferPool::Shelf {
  bool has_given_up(const HostMemory& buffer) const {
    return &buffer.whole() != &buffer && std::ranges::count(slabs, &buffer.whole()) == 0;
  }

  void add_buffers() {
    auto memory = std::make_unique<HostMemory>(slab_buffers * buffer_bytes);
    if (slab_buffers == 1) return free.push_back(std::move(memory));
    const std::shared_ptr<const HostMemory> slab = std::move(memory);
    slabs.push_back(slab.get());
    for (size_t index = 0; index < slab_buffers; ++index)
      free.push_back(std::make_unique<HostMemory>(slab, index * buffer_bytes, buffer_bytes));
  }

  size_t buffer_bytes = 0;
  size_t slab_buffers = 1;
  std::mutex mutex;
  std::vector<const HostMemory*> slabs;  // Their buffers own them.
  std::vector<std::unique_ptr<HostMemory>> free;
  size_t held = 0;
};

BufferPool::BufferPool(size_t buffer_bytes, size_t slab_buffers) : shelf_(std::make_shared<Shelf>()) {
  shelf_->buffer_bytes = buffer_bytes;
  shelf_->slab_buffers = slab_buffers;
}

size_t BufferPool::spare_buffers(size_t slab_buffers) { return slab_buffers + kLingeringBuffers; }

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

bool BufferPool::trim(size_t count) const {
  const std::lock_guard lock(shelf_->mutex);
  if (shelf_->slab_buffers == 1) {
    shelf_->free.resize(std::min(shelf_->free.size(), count - std::min(count, shelf_->held)));
    return false;
  }
  const size_t slabs = divide_up(count + kLingeringBuffers, shelf_->slab_buffers);
  if (shelf_->slabs.size() <= slabs) return false;
  shelf_->slabs.resize(slabs);
  std::erase_if(shelf_->free, [&](const auto& buffer) { return shelf_->has_given_up(*buffer); });
  return true;
}

bool BufferPool::has_given_up(const HostMemory& buffer) const {
  const std::lock_guard lock(shelf_->mutex);
  return shelf_->has_given_up(buffer);
}

std::shared_ptr<HostMemory> BufferPool::take() const {
  std::unique_lock lock(shelf_->mutex);
  if (shelf_->free.empty()) shelf_->add_buffers();
  std::unique_ptr<HostMemory> buffer = std::move(shelf_->free.back());
  shelf_->free.pop_back();
  ++shelf_->held;
  lock.unlock();
  return {buffer.release(), [shelf = shelf_](HostMemory* returned) {
            std::unique_ptr<HostMemory> owned(returned);
            const std::lock_guard returning(shelf->mutex);
            --shelf->held;
            if (!shelf->has_given_up(*owned)) shelf->free.push_back(std::move(owned));
          }};
}

}  // namespace millrace
