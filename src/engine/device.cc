#include "engine/device.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/parsing.h"
#include "compute/cuda/gpu.h"

namespace millrace {
namespace {

// None if `name` is not cuda:N.
std::optional<int> ordinal_in(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  return parse_whole<uint16_t>(name.substr(kPrefix.size()));
}

// A second trial could fail for want of the memory that the model has taken.
GpuSearch find_gpu_once(std::optional<int> wanted) {
  static std::mutex mutex;
  static std::map<std::optional<int>, GpuSearch> searches;
  const std::lock_guard lock(mutex);
  if (!searches.contains(wanted)) searches.emplace(wanted, find_gpu(wanted));
  return searches.at(wanted);
}

}  // namespace

DeviceChoice choose_device(std::string_view name) {
  if (name == "cpu") return {};
  const std::optional<int> wanted = ordinal_in(name);
  if (name != "auto" && name != "cuda" && !wanted)
    fail("unknown device {}; use auto, cpu, cuda or cuda:N", quote(name));
  const GpuSearch search = find_gpu_once(wanted);
  if (name == "auto") return {search.ordinal, search.reason, search.failures};
  if (!search.ordinal)
    fail("--device {} cannot be used, since {}; {}, or use --device cpu", quote(name), search.reason, search.remedy);
  return {search.ordinal, "", search.failures};
}

}  // namespace millrace
