#include "engine/text/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace millrace {
namespace {

struct Style {
  std::string_view after_item;
  std::string_view after_key;
  bool sorts_keys;
};

void write(const Json& value, const Style& style, std::string& text);

void write_string(std::string_view value, std::string& text) {
  text += '"';
  text += escape_json(value);
  text += '"';
}

void write_container(const Json& container, const Style& style, std::string& text) {
  const bool is_object = container.type == Json::Type::kObject;
  std::vector<size_t> order(container.items.size());
  std::iota(order.begin(), order.end(), 0);
  if (is_object && style.sorts_keys) {
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return container.keys[a] < container.keys[b]; });
  }
  text += is_object ? '{' : '[';
  for (const size_t index : order) {
    if (index != order.front()) text += style.after_item;
    if (is_object) {
      write_string(container.keys[index], text);
      text += style.after_key;
    }
    write(container.items[index], style, text);
  }
  text += is_object ? '}' : ']';
}

void write(const Json& value, const Style& style, std::string& text) {
  switch (value.type) {
    case Json::Type::kNull:
      text += "null";
      break;
    case Json::Type::kBoolean:
    case Json::Type::kNumber:
      text += value.text;
      break;
    case Json::Type::kString:
      write_string(value.text, text);
      break;
    case Json::Type::kArray:
    case Json::Type::kObject:
      write_container(value, style, text);
      break;
  }
}

}  // namespace

const Json* Json::find(std::string_view key) const {
  const auto found = std::find(keys.begin(), keys.end(), key);
  return found == keys.end() ? nullptr : &items[static_cast<size_t>(found - keys.begin())];
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const Json* member = find(key);
  return member != nullptr ? *member : null;
}

std::string_view name_of(Json::Type type) {
  constexpr std::array kNames = {"null", "boolean", "number", "string", "array", "object"};
  return kNames[static_cast<size_t>(type)];
}

std::string spaced_json(const Json& value) {
  std::string text;
  write(value, {.after_item = ", ", .after_key = ": ", .sorts_keys = false}, text);
  return text;
}

std::string sorted_compact_json(const Json& value) {
  std::string text;
  write(value, {.after_item = ",", .after_key = ":", .sorts_keys = true}, text);
  return text;
}

std::string escape_json(std::string_view text) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t\b\f";
  constexpr std::string_view kLetters = "\"\\nrtbf";
  std::string escaped;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (const size_t index = kEscaped.find(character); index != std::string_view::npos) {
      escaped += '\\';
      escaped += kLetters[index];
    } else if (byte < 0x20) {
      escaped += fmt::format("\\u{:04x}", byte);
    } else {
      escaped += character;
    }
  }
  return escaped;
}

}  // namespace millrace
