#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

// A GPU's threads as coroutines on one core. Each warp runs as far as the block's next barrier before another starts,
// and an asynchronous copy lands as late as it may, so that a missing barrier or wait gives a wrong result.
namespace millrace::emulator {

struct Index {
  uint32_t x = 0;
  uint32_t y = 0;
  uint32_t z = 0;
};

struct Place {
  Index thread;
  Index block;
  Index block_size;
  Index grid_size;
};

inline Place place;

void run_grid(Index grid_size, uint32_t threads, size_t shared_bytes, const std::function<void()>& kernel);

// Full of NaN when a block starts.
std::byte* shared_bytes();

// Whether any thread of the block said yes.
bool meet_block(bool yes);

// Every lane's words, valid until the next meeting.
using LaneWords = std::array<uint32_t, 6>;
const std::array<LaneWords, 32>& meet_warp(const LaneWords& words);

void start_copy(void* shared, const void* global, size_t size_bytes, size_t valid_bytes);
void end_copy_group();
void await_copy_groups(size_t latest);

}  // namespace millrace::emulator
