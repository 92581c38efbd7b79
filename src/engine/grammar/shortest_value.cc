#include "engine/grammar/shortest_value.h"

#include <algorithm>

#include "base/units.h"

namespace millrace {
namespace {

constexpr size_t kUsualPatternBytes = 64;

class ShortestValues {
 public:
  ShortestValues(const Json& root, size_t most_bytes)
      : too_long_(most_bytes + 1), definition_bytes_(root["$defs"].items.size(), too_long_) {
    // A definition mostly refers to later ones.
    for (bool has_changed = true; std::exchange(has_changed, false);) {
      is_any_too_long_ = false;
      for (size_t index = definition_bytes_.size(); index-- > 0;) {
        const size_t size_bytes = bytes_of(root["$defs"].items[index]);
        has_changed = has_changed || size_bytes < definition_bytes_[index];
        definition_bytes_[index] = size_bytes;
      }
    }
    bytes_of(root);
  }

  bool is_any_too_long() const { return is_any_too_long_; }

 private:
  static size_t count_in(const Json& number) { return parse_whole<size_t>(number.text).value_or(0); }

  size_t bytes_of(const Json& schema) {
    size_t size_bytes = 2 + count_in(schema["minLength"]) + (schema["pattern"].is_null() ? 0 : kUsualPatternBytes);
    if (const Json* target = schema.find("$ref"))
      size_bytes = definition_bytes_.at(std::stoul(target->text.substr(target->text.rfind('/') + 1)));
    if (schema.find("anyOf") != nullptr || schema.find("enum") != nullptr) size_bytes = too_long_;
    for (const Json& part : schema["anyOf"].items) size_bytes = std::min(size_bytes, bytes_of(part));
    for (const Json& value : schema["enum"].items) size_bytes = std::min(size_bytes, spaced_json(value).size());

    const Json& properties = schema["properties"];
    for (size_t index = 0; index < properties.keys.size(); ++index) {
      const size_t member_bytes = properties.keys[index].size() + bytes_of(properties.items[index]);
      if (std::ranges::count(schema["required"].items, properties.keys[index], &Json::text) > 0)
        size_bytes += member_bytes;
    }
    if (const Json* others = schema.find("additionalProperties")) bytes_of(*others);
    // The library always writes these.
    for (const Json& item : schema["prefixItems"].items) size_bytes += bytes_of(item);
    if (const Json* items = schema.find("items")) size_bytes += count_in(schema["minItems"]) * (2 + bytes_of(*items));
    is_any_too_long_ = is_any_too_long_ || size_bytes >= too_long_;
    return std::min(size_bytes, too_long_);
  }

  size_t too_long_;
  std::vector<size_t> definition_bytes_;
  bool is_any_too_long_ = false;
};

}  // namespace

bool has_short_values(const Json& root, size_t most_bytes) {
  return !ShortestValues(root, most_bytes).is_any_too_long();
}

}  // namespace millrace
