// Compiled for AVX2, so it includes nothing that the linker could share with other files.
#define XXH_INLINE_ALL
// The bytes come from memory, whose latency the default distance does not cover.
#define XXH_PREFETCH_DIST 2048
#include <xxhash.h>

namespace millrace {

uint64_t checksum_with_avx2(const void* bytes, size_t size_bytes) { return XXH3_64bits(bytes, size_bytes); }

}  // namespace millrace
