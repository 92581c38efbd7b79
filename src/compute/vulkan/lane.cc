#include "compute/vulkan/lane.h"

#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/units.h"

namespace millrace::vulkan {
namespace {

// To sleep and be woken takes longer than most of a layer's kernels.
constexpr double kPollSeconds = 2e-3;

}  // namespace

Lane::Lane(const Device& device, Device::QueueSlot slot) : device_(device) {
  const Instance& api = device.api();
  api.vkGetDeviceQueue(device.handle(), slot.family, slot.index, &queue_);
  const VkSemaphoreTypeCreateInfo type{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr,
                                       VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo semaphore_info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  VkSemaphore timeline = VK_NULL_HANDLE;
  check(api.vkCreateSemaphore(device.handle(), &semaphore_info, nullptr, &timeline), "start");
  timeline_ = device.own(timeline, api.vkDestroySemaphore);
  const VkCommandPoolCreateInfo pool_info{
      VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr,
      VK_COMMAND_POOL_CREATE_TRANSIENT_BIT | VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, slot.family};
  VkCommandPool pool = VK_NULL_HANDLE;
  check(api.vkCreateCommandPool(device.handle(), &pool_info, nullptr, &pool), "start");
  pool_ = device.own(pool, api.vkDestroyCommandPool);
}

VkCommandBuffer Lane::record() {
  check(failure_, "compute or copy");
  if (recording_ == VK_NULL_HANDLE) {
    VkCommandBuffer commands = VK_NULL_HANDLE;
    if (!used_.empty() && has_passed(used_.front().second)) {
      commands = used_.front().first;
      used_.pop_front();
    } else {
      const VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool_.get(),
                                             VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
      check(device_.api().vkAllocateCommandBuffers(device_.handle(), &info, &commands), "queue its work");
    }
    const VkCommandBufferBeginInfo once{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, nullptr,
                                        VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    check(device_.api().vkBeginCommandBuffer(commands, &once), "queue its work");
    recording_ = commands;
  }
  has_commands_ = true;
  is_separated_ = false;
  return recording_;
}

void Lane::separate(VkPipelineStageFlags earlier, VkPipelineStageFlags later, VkAccessFlags written,
                    VkAccessFlags used) {
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, written, used};
  device_.api().vkCmdPipelineBarrier(record(), earlier, later, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void Lane::separate_kernels() {
  if (is_separated_) return;
  separate(VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_WRITE_BIT,
           VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
}

void Lane::separate_all() {
  if (is_separated_) return;
  separate(VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT,
           VK_ACCESS_MEMORY_WRITE_BIT,
           VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT | VK_ACCESS_HOST_READ_BIT);
  is_separated_ = true;
}

void Lane::copy(const Place& from, const Place& to, uint64_t size_bytes) {
  separate_all();
  const VkBufferCopy region{from.offset, to.offset, size_bytes};
  device_.api().vkCmdCopyBuffer(record(), from.buffer, to.buffer, 1, &region);
  separate_all();
}

void Lane::fill_with_zeros(const Place& start, uint64_t size_bytes) {
  separate_all();
  device_.api().vkCmdFillBuffer(record(), start.buffer, start.offset, size_bytes, 0);
  separate_all();
}

// Even a position that has passed is waited for, since that is what makes its results visible here.
void Lane::hold(Lane& other, uint64_t position) {
  if (&other == this) return;
  if (has_commands_ && !other.has_passed(position)) submit();
  const std::pair before(has_commands_, is_separated_);
  record();
  std::tie(has_commands_, is_separated_) = before;
  uint64_t& held = holds_[other.timeline_.get()];
  held = std::max(held, position);
}

uint64_t Lane::submit() {
  check(failure_, "compute or copy");
  if (recording_ == VK_NULL_HANDLE) return submitted_;
  separate_all();
  std::vector<VkSemaphore> semaphores;
  std::vector<uint64_t> positions;
  for (const auto& [semaphore, position] : std::exchange(holds_, {})) {
    semaphores.push_back(semaphore);
    positions.push_back(position);
  }
  const auto holds = static_cast<uint32_t>(semaphores.size());
  const std::vector<VkPipelineStageFlags> stages(holds, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT);
  VkSemaphore timeline = timeline_.get();
  const uint64_t end = position();
  const VkTimelineSemaphoreSubmitInfo values{
      VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, nullptr, holds, positions.data(), 1, &end};
  const VkSubmitInfo info{
      VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, holds, semaphores.data(), stages.data(), 1, &recording_, 1, &timeline};
  failure_ = device_.api().vkEndCommandBuffer(recording_);
  if (failure_ == VK_SUCCESS) failure_ = device_.api().vkQueueSubmit(queue_, 1, &info, VK_NULL_HANDLE);
  check(failure_, "compute or copy");
  used_.emplace_back(std::exchange(recording_, VK_NULL_HANDLE), end);
  has_commands_ = false;
  return submitted_ = end;
}

bool Lane::has_passed(uint64_t position) {
  if (position > passed_ && failure_ == VK_SUCCESS) {
    failure_ = device_.api().vkGetSemaphoreCounterValue(device_.handle(), timeline_.get(), &passed_);
    // Some drivers tell of a reset only by raising every semaphore to its limit.
    if (passed_ > submitted_) failure_ = VK_ERROR_DEVICE_LOST;
  }
  check(failure_, "compute or copy");
  return position <= passed_;
}

void Lane::wait_for(uint64_t position) {
  if (position > submitted_) submit();
  if (position > std::exchange(awaited_, std::max(awaited_, position))) ++waits_;
  // A software driver needs the core.
  const double poll_seconds = device_.adapter().is_software ? 0 : kPollSeconds;
  VkSemaphore timeline = timeline_.get();
  const VkSemaphoreWaitInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &timeline, &position};
  for (const Stopwatch time; !has_passed(position);) {
    if (time.seconds() >= poll_seconds) failure_ = device_.api().vkWaitSemaphores(device_.handle(), &info, UINT64_MAX);
  }
}

void Lane::settle() noexcept {
  try {
    if (!has_passed(position())) wait_for(position());
  } catch (const std::exception&) {
    // What was submitted before the failure may still run.
    VkSemaphore timeline = timeline_.get();
    const VkSemaphoreWaitInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &timeline, &submitted_};
    device_.api().vkWaitSemaphores(device_.handle(), &info, UINT64_MAX);
  }
}

Ring::Ring(const Device& device, Lane& lane, MemoryKind kind, uint64_t most_piece_bytes)
    : lane_(lane), segment_bytes_(most_piece_bytes), memory_(device, kind, kSegments * most_piece_bytes) {}

Place Ring::take(uint64_t size_bytes) {
  require(size_bytes <= segment_bytes_, "a piece fits the ring");
  if (taken_bytes_ + size_bytes > segment_bytes_) {
    last_uses_[(segment_ + kSegments - 1) % kSegments] = lane_.submit();
    segment_ = (segment_ + 1) % kSegments;
    taken_bytes_ = 0;
    if (!lane_.has_passed(last_uses_[segment_])) lane_.wait_for(last_uses_[segment_]);
  }
  const Place piece = memory_.start().plus(segment_ * segment_bytes_ + taken_bytes_);
  taken_bytes_ += round_up(size_bytes, 256);
  return piece;
}

}  // namespace millrace::vulkan
