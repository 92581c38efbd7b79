#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "system/darwin.h"

// macOS as far as Millrace's own calls can tell, on Linux. As on a Mac, a write stays in the cache unless its
// descriptor has F_NOCACHE, any read is served from there, and only msync() removes it. Two variables steer a whole
// program:
//
//   FAKE_MACOS_GARBLED     the drive garbles large writes to files whose paths hold this text
//   FAKE_MACOS_ASSERTIONS  this file gets a line "held" or "released" as the program keeps the machine awake, or stops
namespace millrace::fake_macos {

inline constexpr uint32_t kPageBytes = 16384;
inline constexpr uint32_t kPagesPerGib = (1 << 30) / kPageBytes;

// Tests may change it.
struct Machine {
  std::map<std::string, uint64_t> settings = {{"hw.memsize", uint64_t{16} << 30}, {"hw.physicalcpu", 2}};
  std::map<std::string, std::string> texts;  // The settings that are no numbers.
  vm_statistics64_data_t pages = {.free_count = 8 * kPagesPerGib, .internal_page_count = 8 * kPagesPerGib};
};

Machine& machine();

uint64_t cached_bytes(const std::filesystem::path& path);
// As if another program had left this in the cache, and the drive held something else.
void plant_in_cache(const std::filesystem::path& path, uint64_t offset, const std::string& bytes);

}  // namespace millrace::fake_macos
