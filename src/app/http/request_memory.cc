#include "app/http/request_memory.h"

#include "app/http/http_server.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace millrace {
namespace {

// A lease up to this size may take the last of the memory, whatever it is for.
constexpr uint64_t kSmallLeaseBytes = kMiB;

// Left to itself, glibc keeps up to 64 MiB of freed memory in each of eight arenas for a core.
void keep_little_freed_memory() {
#ifdef __GLIBC__
  ::mallopt(M_ARENA_MAX, 4);
  ::mallopt(M_MMAP_THRESHOLD, kMiB);
  ::mallopt(M_TRIM_THRESHOLD, 2 * kMiB);
#endif
}

void return_freed_memory() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

}  // namespace

RequestMemory::RequestMemory(uint64_t total_bytes) : total_bytes_(total_bytes) { keep_little_freed_memory(); }

uint64_t RequestMemory::limit_bytes(Use use, uint64_t lease_bytes) const {
  if (use == Use::kConnection || lease_bytes <= kSmallLeaseBytes) return total_bytes_;
  return total_bytes_ / 8 * (use == Use::kAnswer ? 7 : 6);
}

RequestMemory::Lease::~Lease() {
  if (was_large_) return_freed_memory();
  memory_.held_bytes_ -= bytes_;
}

bool RequestMemory::Lease::change(uint64_t bytes, uint64_t fallback_bytes) {
  if (bytes + kSmallLeaseBytes < bytes_) return_freed_memory();
  for (uint64_t held_bytes = memory_.held_bytes_;;) {
    const uint64_t others_bytes = held_bytes - bytes_;
    const bool fits = bytes <= bytes_ || others_bytes + bytes <= memory_.limit_bytes(use_, bytes);
    const uint64_t own_bytes = fits ? bytes : fallback_bytes;
    if (!memory_.held_bytes_.compare_exchange_weak(held_bytes, others_bytes + own_bytes)) continue;
    bytes_ = own_bytes;
    was_large_ = was_large_ || bytes_ > kSmallLeaseBytes;
    return fits;
  }
}

void RequestMemory::Lease::hold(uint64_t bytes) {
  if (change(bytes, 0)) return;
  // Its own connection takes a little too.
  const uint64_t most_bytes = memory_.limit_bytes(use_, bytes) - kSmallLeaseBytes;
  if (bytes <= most_bytes)
    throw HttpError(503, "other requests take the memory that this one needs; try again soon, or raise --memory");
  throw HttpError(413,
                  fmt::format("the request needs more than the {} of memory that one may take; {} or raise --memory",
                              format_bytes(most_bytes),
                              use_ == Use::kAnswer ? "ask for fewer choices or logprobs," : "shorten it"));
}

}  // namespace millrace
