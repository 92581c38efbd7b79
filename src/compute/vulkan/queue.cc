#include "compute/vulkan/queue.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "compute/gpu_backend.h"
#include "compute/vulkan/shaders.h"

namespace millrace::vulkan {

Queue::Queue(const Device& device, const Cancellation& cancellation)
    : device_(device),
      cancellation_(cancellation),
      heap_(device, [this] { settle_all_work(); }),
      lane_(device, device.operations()),
      lists_(device, lane_, MemoryKind::kToKernels, kMostListBytes),
      results_(device, lane_, MemoryKind::kHost, kMostListBytes) {
  const VkPushConstantRange operands{VK_SHADER_STAGE_COMPUTE_BIT, 0, kOperandBytes};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &operands};
  VkPipelineLayout layout = VK_NULL_HANDLE;
  check(device.api().vkCreatePipelineLayout(device.handle(), &info, nullptr, &layout), "start");
  layout_ = device.own(layout, device.api().vkDestroyPipelineLayout);
}

void Queue::settle_all_work() {
  lane_.settle();
  if (settle_copies) settle_copies();
}

void Queue::begin_step() {
  lane_.separate_kernels();
  running_products_.clear();
}

void Queue::begin_product(Rows input, Rows output) {
  if (running_products_.empty() || must_follow(running_products_, input, output)) begin_step();
  running_products_.emplace_back(input, output);
}

Owned<VkPipeline> Queue::compile(const Kernel& kernel) const {
  const Instance& api = device_.api();
  const std::vector<uint32_t> words = apply_float_rules(shaders().at(kernel.shader), device_.adapter().float_rules);
  const VkShaderModuleCreateInfo code{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0, 4 * words.size(),
                                      words.data()};
  const std::string action = fmt::format("compile the kernel {}", kernel.shader);
  VkShaderModule shader = VK_NULL_HANDLE;
  check(api.vkCreateShaderModule(device_.handle(), &code, nullptr, &shader), action);
  const Owned<VkShaderModule> owned_shader = device_.own(shader, api.vkDestroyShaderModule);

  std::array<VkSpecializationMapEntry, std::tuple_size_v<decltype(kernel.constants)>> entries{};
  for (uint32_t index = 0; index < entries.size(); ++index) entries[index] = {index, 4 * index, 4};
  const VkSpecializationInfo constants{entries.size(), entries.data(), sizeof kernel.constants,
                                       kernel.constants.data()};
  const VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                         .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, nullptr, 0,
                                                   VK_SHADER_STAGE_COMPUTE_BIT, shader, "main", &constants},
                                         .layout = layout_.get()};
  VkPipeline pipeline = VK_NULL_HANDLE;
  check(api.vkCreateComputePipelines(device_.handle(), VK_NULL_HANDLE, 1, &info, nullptr, &pipeline), action);
  return device_.own(pipeline, api.vkDestroyPipeline);
}

void Queue::dispatch(const Kernel& kernel, const Grid& grid, std::span<const std::byte> operands) {
  cancellation_.throw_if_requested();
  if (grid.x * grid.y * grid.z == 0) return;
  check_gpu_limit(grid.x, device_.adapter().most_workgroups_in_x, "workgroups side by side");
  check_gpu_limit(std::max(grid.y, grid.z), kMostWorkgroups, "rows of workgroups");
  Owned<VkPipeline>& pipeline = pipelines_[kernel];
  if (!pipeline) pipeline = compile(kernel);
  const Instance& api = device_.api();
  VkCommandBuffer commands = lane_.record();
  api.vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.get());
  api.vkCmdPushConstants(commands, layout_.get(), VK_SHADER_STAGE_COMPUTE_BIT, 0, operands.size(), operands.data());
  api.vkCmdDispatch(commands, grid.x, grid.y, grid.z);
}

void Queue::count_operations(double operations) {
  if (std::exchange(counted_position_, lane_.position()) != lane_.position()) unsubmitted_operations_ = 0;
  unsubmitted_operations_ += operations;
  if (unsubmitted_operations_ >= kMostSubmittedOperations / 2) lane_.submit();
}

Place Queue::stage(std::span<const std::byte> bytes) {
  const Place staged = lists_.take(bytes.size());
  std::ranges::copy(bytes, staged.mapped);
  return staged;
}

std::unique_ptr<Buffer> Queue::allocate(size_t size_bytes) {
  std::unique_ptr<Buffer> piece = heap_.allocate(size_bytes);
  lane_.fill_with_zeros(heap_.place_of(address_of(piece->address())), Heap::aligned(size_bytes));
  finish();
  return piece;
}

float* Queue::scratch(size_t floats) {
  if (!scratch_ || scratch_->size_bytes() < floats * sizeof(float)) {
    scratch_.reset();  // Never hold both.
    scratch_ = heap_.allocate(
        std::min<uint64_t>(std::bit_ceil(floats * sizeof(float)), round_up(floats * sizeof(float), 32 * kMiB)));
  }
  return reinterpret_cast<float*>(scratch_->address());
}

}  // namespace millrace::vulkan
