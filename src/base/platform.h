#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <vector>

// The calls on files that differ between Linux and macOS. None throws; one that returns false leaves errno set.
namespace millrace::platform {

// Reads and writes through this descriptor will skip the page cache, whatever that holds already.
bool bypass_cache(int descriptor);
// Keeps writes of any size and offset from staying in the page cache, where reads that bypass it would find them.
void write_past_cache(int descriptor);
// Returns once the bytes are past the drive's own cache.
bool flush_to_drive(int descriptor);

// The next read of these bytes comes from the drive, once they have been flushed. A size of 0 means to the end.
void drop_cached(int descriptor, uint64_t offset, uint64_t size_bytes);

// Advice, which macOS does not take.
void expect_random_reads(int descriptor);
void reserve_space(int descriptor, uint64_t offset, uint64_t size_bytes);

// Frees these bytes, which then read as zeros.
bool punch_hole(int descriptor, uint64_t offset, uint64_t size_bytes);

timespec modified_time(const struct stat& status);
timespec changed_time(const struct stat& status);

// A network file system is left out, since a look at one that hangs would hang too.
std::vector<std::filesystem::path> local_mount_points();

// Where programs keep what a user would miss, and what they can learn again. Both are relative to the home folder.
const char* data_folder();
const char* state_folder();

// This program's file, with links resolved. Empty if the system does not tell.
std::filesystem::path program_path();

}  // namespace millrace::platform
