#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

struct DeviceChoice {
  std::optional<int> gpu;  // None for the CPU.
  std::string reason;      // Empty unless the choice was left to Millrace.
  // One line for each GPU that was passed over because it failed, with the remedy.
  std::vector<std::string> passed_over;
};

// `name` is auto, cpu, cuda or cuda:N. Throws an Error for any other, and for a GPU that cannot be used.
DeviceChoice choose_device(std::string_view name);

}  // namespace millrace
