#include "engine/device.h"

#include <charconv>

#include "backend/cuda/gpu.h"
#include "base/error.h"

namespace millrace {
namespace {

// None if `name` is not cuda:N.
std::optional<int> ordinal_in(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  uint16_t ordinal = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + kPrefix.size(), end, ordinal);
  return error == std::errc() && stop == end ? std::optional<int>(ordinal) : std::nullopt;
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
