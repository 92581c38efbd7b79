// Writes every kernel into the current folder as NAME.RULES.spv, as each kind of driver gets it.
#include <fmt/format.h>

#include "base/file.h"
#include "compute/vulkan/shaders.h"
#include "compute/vulkan/spirv.h"

int main() {
  using namespace millrace;
  const std::pair<const char*, vulkan::FloatRules> kinds[] = {
      {"plain", {}}, {"fused", {.has_fma = true, .keeps_subnormals = true}}, {"metal", {.is_metal = true}}};
  for (const auto& [name, words] : vulkan::shaders()) {
    for (const auto& [kind, rules] : kinds) {
      const std::vector<uint32_t> patched = vulkan::apply_float_rules(words, rules);
      File::create(fmt::format("{}.{}.spv", name, kind)).append(std::as_bytes(std::span(patched)));
    }
  }
}
