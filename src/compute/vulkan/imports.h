#pragma once

#include "base/host_memory.h"
#include "compute/vulkan/device.h"

namespace millrace::vulkan {

// The host's memory that the driver has imported, in windows no larger than one of its allocations.
class Imports {
 public:
  // For kernels, neighbouring windows overlap by more than any tile or expert, so each lies within one.
  Imports(std::shared_ptr<const Device> device, bool is_for_kernels);

  // For as long as it lives. After a refusal, no more is imported than there was then.
  bool try_to_import(const HostMemory& memory);
  // Where these bytes begin, and how many of them that window has. That is none if they are not imported.
  std::pair<Place, size_t> find(std::span<const std::byte> bytes) const;

 private:
  struct Windows;
  std::shared_ptr<Windows> windows_;  // Shared with the pins, which may outlive this, and end on any thread.
  bool is_for_kernels_;
};

}  // namespace millrace::vulkan
