#pragma once

#include <map>

#include "base/cancellation.h"
#include "compute/backend.h"
#include "compute/vulkan/heap.h"
#include "compute/vulkan/lane.h"

namespace millrace::vulkan {

// A shader, with the values of its constants in the order of their numbers.
struct Kernel {
  std::string_view shader;
  std::array<uint32_t, 3> constants{};

  bool operator<(const Kernel& other) const {
    return std::tie(shader, constants) < std::tie(other.shader, other.constants);
  }
};

// Of workgroups. An empty one launches nothing.
struct Grid {
  size_t x = 1;
  size_t y = 1;
  size_t z = 1;
};

inline constexpr size_t kMostWorkgroups = 65535;  // On each side of a grid, on every GPU.

// As kernels have them.
struct KernelRows {
  KernelRows() = default;
  KernelRows(Rows rows)  // NOLINT(google-explicit-constructor)
      : start(address_of(rows.data)),
        stride(static_cast<uint32_t>(rows.stride)),
        width(static_cast<uint32_t>(rows.width)) {}

  VkDeviceAddress start = 0;
  uint32_t stride = 0;
  uint32_t width = 0;
};

// One GPU's kernels in their order, and the memory that they use.
class Queue {
 public:
  // Systems reset a GPU whose submission lasts for seconds, so none gets much more arithmetic than this.
  static constexpr double kMostSubmittedOperations = 256e9;

  Queue(const Device& device, const Cancellation& cancellation);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() { lane_.settle(); }

  const Device& device() const { return device_; }
  Lane& lane() { return lane_; }
  Heap& heap() { return heap_; }
  void finish() { lane_.wait_for(lane_.position()); }

  // The kernel starts once all before it have ended.
  template <typename Operands>
  void run(const Kernel& kernel, const Grid& grid, const Operands& operands) {
    begin_step();
    run_beside(kernel, grid, operands);
  }
  // The kernels that follow wait for all earlier ones, and not for each other.
  void begin_step();
  // The same for a product, which waits only if it has to do with those that may still run.
  void begin_product(Rows input, Rows output);
  template <typename Operands>
  void run_beside(const Kernel& kernel, const Grid& grid, const Operands& operands) {
    static_assert(sizeof(Operands) <= kOperandBytes);
    dispatch(kernel, grid, std::as_bytes(std::span(&operands, 1)));
  }
  // Told after the kernels that do them.
  void count_operations(double operations);

  // At most kMostListBytes. The next kernel may have two such lists.
  template <typename T>
  VkDeviceAddress list(std::span<const T> items) {
    return stage(std::as_bytes(items)).address;
  }
  Place stage(std::span<const std::byte> bytes);
  // At most kMostListBytes that kernels write and the host then reads.
  Place take_results(size_t size_bytes) { return results_.take(size_bytes); }

  // Zeroed before this returns. Freeing it waits for all that the GPU does, by `settle_copies` too.
  std::unique_ptr<Buffer> allocate(size_t size_bytes);
  std::function<void()> settle_copies;
  // Valid until the next call.
  float* scratch(size_t floats);

 private:
  static constexpr uint32_t kOperandBytes = 128;

  void settle_all_work();
  void dispatch(const Kernel& kernel, const Grid& grid, std::span<const std::byte> operands);
  Owned<VkPipeline> compile(const Kernel& kernel) const;

  const Device& device_;
  const Cancellation& cancellation_;
  Owned<VkPipelineLayout> layout_;
  std::map<Kernel, Owned<VkPipeline>> pipelines_;
  Heap heap_;
  Lane lane_;
  Ring lists_;
  Ring results_;
  // The inputs and outputs of all kernels since the last barrier, unless one of them is no product.
  std::vector<std::pair<Rows, Rows>> running_products_;
  double unsubmitted_operations_ = 0;
  uint64_t counted_position_ = 0;
  std::unique_ptr<Buffer> scratch_;
};

}  // namespace millrace::vulkan
