#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace millrace {

// XXH3, 64 bits, with no seed. Stored formats depend on it.
uint64_t checksum_of(std::span<const std::byte> bytes);

}  // namespace millrace
