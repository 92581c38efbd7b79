#include "engine/device.h"

#include "backend/cuda/gpu.h"
#include "base/error.h"
#include "base/parsing.h"

namespace millrace {
namespace {

// None if `name` is not cuda:N.
std::optional<int> ordinal_in(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  return parse_whole<uint16_t>(name.substr(kPrefix.size()));
}

}  // namespace

DeviceChoice choose_device(std::string_view name) {
  if (name == "cpu") return {};
  const std::optional<int> wanted = ordinal_in(name);
  if (name != "auto" && name != "cuda" && !wanted)
    fail("unknown device {}; use auto, cpu, cuda or cuda:N", quote(name));
  const GpuSearch search = find_gpu(wanted);
  if (name == "auto") return {search.ordinal, search.reason};
  if (!search.ordinal)
    fail("--device {} cannot be used, since {}; {}, or use --device cpu", quote(name), search.reason, search.remedy);
  return {search.ordinal};
}

}  // namespace millrace
