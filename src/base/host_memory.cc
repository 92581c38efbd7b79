#include "base/host_memory.h"

#include <sys/mman.h>

#include <utility>

#include "base/error.h"
#include "base/units.h"

namespace millrace {

HostMemory::HostMemory(size_t size_bytes) {
  if (size_bytes == 0) return;
  void* address = ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): MAP_FAILED is the system's own cast.
  if (address == MAP_FAILED) fail("out of memory: {} more was refused; close other programs", format_bytes(size_bytes));
#ifdef MADV_HUGEPAGE
  ::madvise(address, size_bytes, MADV_HUGEPAGE);
#endif
  bytes_ = {static_cast<std::byte*>(address), size_bytes};
}

HostMemory::HostMemory(std::shared_ptr<const HostMemory> whole, size_t offset, size_t size_bytes)
    : bytes_(whole->bytes().subspan(offset, size_bytes)), whole_(std::move(whole)) {}

HostMemory::HostMemory(HostMemory&& other) noexcept
    : bytes_(std::exchange(other.bytes_, {})), whole_(std::move(other.whole_)), pin_(std::move(other.pin_)) {}

HostMemory& HostMemory::operator=(HostMemory&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  std::swap(whole_, other.whole_);
  std::swap(pin_, other.pin_);
  return *this;
}

HostMemory::~HostMemory() {
  pin_.reset();
  if (!bytes_.empty() && !whole_) ::munmap(bytes_.data(), bytes_.size());
}

void HostMemory::touch() const {
  for (size_t offset = 0; offset < bytes_.size(); offset += kPageBytes) {
    volatile std::byte& first = bytes_[offset];
    first = std::byte{0};
  }
}

void HostMemory::reserve(size_t size_bytes) {
  if (size_bytes <= bytes_.size()) return;
  *this = HostMemory();  // Never hold both.
  *this = HostMemory(size_bytes);
}

}  // namespace millrace
