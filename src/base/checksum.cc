#include "base/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace millrace {

#ifdef __x86_64__

// In checksum_avx2.cc. Every byte read passes through here, and packaged libraries stop at SSE2, at half the speed.
uint64_t checksum_with_avx2(const void* bytes, size_t size_bytes);

#endif

uint64_t checksum_of(std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return checksum_with_avx2(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace millrace
