// What the heap asks of a driver that rounds each allocation up, at the released model's sizes.
#include "compute/gpu_heap.h"

#include <gtest/gtest.h>

#include "base/host_memory.h"

namespace millrace {
namespace {

class HeapOfAGpu : public testing::Test {
 protected:
  // Its pages are never touched.
  struct RoundedSlab final : Buffer {
    RoundedSlab(uint64_t wanted_bytes, uint64_t& all_bytes) : memory(round_up(wanted_bytes, 2 * kMiB)), all(all_bytes) {
      all += memory.size_bytes();
    }
    RoundedSlab(const RoundedSlab&) = delete;
    RoundedSlab& operator=(const RoundedSlab&) = delete;
    ~RoundedSlab() override { all -= memory.size_bytes(); }

    std::byte* address() const override { return memory.data(); }
    size_t size_bytes() const override { return memory.size_bytes(); }

    HostMemory memory;
    uint64_t& all;
  };

  static constexpr uint64_t kTrunkBytes = 2 * kGiB;

  std::vector<std::unique_ptr<Buffer>> take_many(size_t count, uint64_t size_bytes) {
    std::vector<std::unique_ptr<Buffer>> pieces;
    while (pieces.size() < count) pieces.push_back(heap_.allocate(size_bytes));
    return pieces;
  }

  uint64_t driver_bytes_ = 0;
  std::vector<uint64_t> driver_bytes_at_waits_;
  GpuHeap heap_{[this](uint64_t size_bytes) { return std::make_unique<RoundedSlab>(size_bytes, driver_bytes_); },
                [this] { driver_bytes_at_waits_.push_back(driver_bytes_); }};
};

TEST_F(HeapOfAGpu, PagesAndStatesLoseUnderAHundredthToRounding) {
  const auto trunk = heap_.allocate(kTrunkBytes);
  const uint64_t at_first = driver_bytes_;
  // Pages of K3 and of K3.1, and a layer's KDA state.
  for (const uint64_t size_bytes : {7'077'888, 8'650'752, 6'733'824}) {
    auto pieces = take_many(1000, size_bytes);
    EXPECT_LE(driver_bytes_ - at_first, 1010 * size_bytes + GpuHeap::kMostSharedBytes) << size_bytes;
    pieces.clear();
    EXPECT_EQ(driver_bytes_, at_first);
  }
}

TEST_F(HeapOfAGpu, KnowsWhatTheGapsHoldAndFillsThemFirst) {
  constexpr uint64_t kPageSetBytes = 7'077'888;
  const auto trunk = heap_.allocate(kTrunkBytes);
  auto pieces = take_many(200, kPageSetBytes);
  const uint64_t all_bytes = driver_bytes_;
  for (size_t index = 0; index < pieces.size(); index += 2) pieces[index].reset();
  EXPECT_EQ(heap_.idle_bytes(), driver_bytes_ - kTrunkBytes - 100 * kPageSetBytes);
  const auto later_pieces = take_many(100, kPageSetBytes);
  EXPECT_EQ(driver_bytes_, all_bytes);
}

TEST_F(HeapOfAGpu, WaitsForTheGpuBeforeItFreesAPiece) {
  auto trunk = heap_.allocate(kTrunkBytes);
  const uint64_t all_bytes = driver_bytes_;
  trunk.reset();
  EXPECT_EQ(driver_bytes_at_waits_, std::vector{all_bytes});
  EXPECT_EQ(driver_bytes_, 0);
}

}  // namespace
}  // namespace millrace
