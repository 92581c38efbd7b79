// Work that a GPU does in order, and memory that it uses in passing.
#pragma once

#include <array>
#include <deque>
#include <map>

#include "compute/vulkan/device.h"

namespace millrace::vulkan {

// Commands are recorded, and go to the GPU when they are submitted. A position counts submissions.
class Lane {
 public:
  Lane(const Device& device, Device::QueueSlot slot);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() { settle(); }

  VkCommandBuffer record();
  // Earlier kernels end before later ones begin.
  void separate_kernels();
  // A copy or a fill follows all that came before, and precedes all that follows.
  void copy(const Place& from, const Place& to, uint64_t size_bytes);
  void fill_with_zeros(const Place& start, uint64_t size_bytes);
  // What is recorded from now on waits for a position that `other` has submitted.
  void hold(Lane& other, uint64_t position);

  // It passes once all that is recorded has run, and its results are there for the host too.
  uint64_t position() const { return submitted_ + (recording_ != VK_NULL_HANDLE ? 1 : 0); }
  uint64_t submitted() const { return submitted_; }
  // Returns position().
  uint64_t submit();
  bool has_passed(uint64_t position);
  void wait_for(uint64_t position);
  // Waits for all, before memory is freed. A GPU that has failed uses none, and its failure is reported elsewhere.
  void settle() noexcept;
  uint64_t waits() const { return waits_; }

 private:
  void separate(VkPipelineStageFlags earlier, VkPipelineStageFlags later, VkAccessFlags written, VkAccessFlags used);
  void separate_all();

  const Device& device_;
  VkQueue queue_ = VK_NULL_HANDLE;
  Owned<VkSemaphore> timeline_;
  Owned<VkCommandPool> pool_;
  std::deque<std::pair<VkCommandBuffer, uint64_t>> used_;  // With their positions.
  VkCommandBuffer recording_ = VK_NULL_HANDLE;
  bool has_commands_ = false;
  bool is_separated_ = true;  // By separate_all(), from all that is recorded.
  std::map<VkSemaphore, uint64_t> holds_;
  uint64_t submitted_ = 0;
  uint64_t passed_ = 0;
  uint64_t awaited_ = 0;
  uint64_t waits_ = 0;
  VkResult failure_ = VK_SUCCESS;  // Work that was lost would leave later results wrong, so it stays.
};

// Memory that the host can see, for a lane's commands. A piece is good for those that are recorded before the next
// piece but one is taken, and is not handed out again until they have run.
class Ring {
 public:
  Ring(const Device& device, Lane& lane, MemoryKind kind, uint64_t most_piece_bytes);
  ~Ring() { lane_.settle(); }

  uint64_t most_piece_bytes() const { return segment_bytes_; }
  Place take(uint64_t size_bytes);

 private:
  static constexpr size_t kSegments = 4;

  Lane& lane_;
  uint64_t segment_bytes_;
  Allocation memory_;
  std::array<uint64_t, kSegments> last_uses_{};
  size_t segment_ = 0;
  uint64_t taken_bytes_ = 0;
};

}  // namespace millrace::vulkan
