#include "threads.h"

#include <ucontext.h>

#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "base/host_memory.h"

namespace millrace::emulator {
namespace {

constexpr uint32_t kLanes = 32;
constexpr uint32_t kMaxThreads = 1024;
constexpr size_t kStackBytes = size_t{128} * 1024;

enum class Stop : uint8_t { kWarpMeeting, kBlockMeeting, kEnd };

struct Copy {
  void* to;
  const void* from;
  size_t size_bytes;
  size_t valid_bytes;
  size_t group;
};

struct Thread {
  std::jmp_buf context{};
  HostMemory stack;
  Stop stop = Stop::kEnd;
  size_t warp_meetings = 0;
  size_t ended_groups = 0;
  std::vector<Copy> copies;
};

struct Block {
  const std::function<void()>* kernel = nullptr;
  std::vector<Thread> threads = std::vector<Thread>(kMaxThreads);
  std::vector<std::byte> shared;
  // A lane may be one meeting ahead of another.
  std::array<std::array<LaneWords, kLanes>, 2> words{};
  bool any_said_yes = false;
  bool last_answer = false;
  std::jmp_buf scheduler{};
};

Block block;

// An exception could not leave a coroutine.
void insist(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "a kernel broke this rule: %s\n", rule);
  std::abort();
}

Thread& current() { return block.threads[place.thread.x]; }

// Far faster than swapcontext(), which makes a system call.
void switch_context(std::jmp_buf& from, std::jmp_buf& to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

// Hands over to the next lane, or to the scheduler after the last.
void pause(Stop stop) {
  Thread& thread = current();
  thread.stop = stop;
  const bool is_last = ++place.thread.x % kLanes == 0;
  switch_context(thread.context, is_last ? block.scheduler : current().context);
}

void run_thread() {
  switch_context(current().context, block.scheduler);
  for (;; pause(Stop::kEnd)) (*block.kernel)();
}

void prepare(Thread& thread) {
  thread.stop = Stop::kBlockMeeting;
  thread.warp_meetings = thread.ended_groups = 0;
  thread.copies.clear();
  if (thread.stack.size_bytes() > 0) return;
  thread.stack = HostMemory(kStackBytes);
  ucontext_t start{};
  getcontext(&start);
  start.uc_stack = {.ss_sp = thread.stack.data(), .ss_size = kStackBytes};
  makecontext(&start, run_thread, 0);
  if (_setjmp(block.scheduler) == 0) setcontext(&start);
}

// Returns whether the warp waits at a barrier.
bool run_warp(uint32_t first) {
  const Stop& stop = block.threads[first].stop;
  if (stop == Stop::kEnd) return false;
  do {
    place.thread.x = first;
    switch_context(block.scheduler, current().context);
    for (uint32_t lane = 1; lane < kLanes; ++lane)
      insist(block.threads[first + lane].stop == stop, "a warp's lanes meet together");
  } while (stop == Stop::kWarpMeeting);
  return stop == Stop::kBlockMeeting;
}

void run_block(uint32_t threads, size_t shared_bytes) {
  block.shared.assign(shared_bytes, std::byte{0xff});
  for (place.thread.x = 0; place.thread.x < threads; ++place.thread.x) prepare(current());
  // Blocks take turns to go backwards, so that either side of a race comes first.
  const bool backwards = (place.block.x + place.block.y + place.block.z) % 2 == 1;
  for (bool waiting = true; waiting;) {
    waiting = block.any_said_yes = false;
    for (uint32_t first = 0; first < threads; first += kLanes)
      waiting |= run_warp(backwards ? threads - kLanes - first : first);
    block.last_answer = block.any_said_yes;
  }
}

}  // namespace

void run_grid(Index grid_size, uint32_t threads, size_t shared_bytes, const std::function<void()>& kernel) {
  insist(threads > 0 && threads % kLanes == 0 && threads <= kMaxThreads, "a block is 1 to 32 whole warps");
  block.kernel = &kernel;
  place = {.block_size = {threads, 1, 1}, .grid_size = grid_size};
  for (uint32_t index = 0; index < grid_size.x * grid_size.y * grid_size.z; ++index) {
    place.block = {index % grid_size.x, index / grid_size.x % grid_size.y, index / grid_size.x / grid_size.y};
    run_block(threads, shared_bytes);
  }
}

std::byte* shared_bytes() { return block.shared.data(); }

bool meet_block(bool yes) {
  block.any_said_yes |= yes;
  pause(Stop::kBlockMeeting);
  return block.last_answer;
}

const std::array<LaneWords, 32>& meet_warp(const LaneWords& words) {
  auto& all = block.words[current().warp_meetings++ % 2];
  all[place.thread.x % kLanes] = words;
  pause(Stop::kWarpMeeting);
  return all;
}

void start_copy(void* shared, const void* global, size_t size_bytes, size_t valid_bytes) {
  insist((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % size_bytes == 0,
         "an asynchronous copy is aligned");
  std::memset(shared, 0xff, size_bytes);
  current().copies.push_back({shared, global, size_bytes, valid_bytes, current().ended_groups});
}

void end_copy_group() { ++current().ended_groups; }

void await_copy_groups(size_t latest) {
  std::erase_if(current().copies, [&](const Copy& copy) {
    if (copy.group + latest >= current().ended_groups) return false;
    std::memset(copy.to, 0, copy.size_bytes);
    std::memcpy(copy.to, copy.from, copy.valid_bytes);
    return true;
  });
}

}  // namespace millrace::emulator
