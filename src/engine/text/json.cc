#include "engine/text/json.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "base/error.h"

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

Json Json::object(std::vector<std::pair<std::string, Json>> members) {
  Json object{Type::kObject};
  for (auto& [key, value] : members) {
    if (!value.is_null()) object.add(std::move(key), std::move(value));
  }
  return object;
}

void Json::add(std::string key, Json value) {
  keys.push_back(std::move(key));
  items.push_back(std::move(value));
}

Field Field::absent() {
  static const Json null;
  return {null, ""};
}

Field Field::required() const {
  if (is_null()) fail("{} is missing; add it", path());
  return *this;
}

void Field::fail_type(std::string_view wanted) const {
  fail("{} is a JSON {}; make it {}", path(), name_of(value_->type), wanted);
}

void Field::expect(Json::Type type, std::string_view wanted) const {
  if (!is_null() && !is(type)) fail_type(wanted);
}

Field Field::operator[](std::string_view key) const {
  expect(Json::Type::kObject, "an object");
  return {(*value_)[key], path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key)};
}

std::vector<Field> Field::items() const {
  expect(Json::Type::kArray, "an array");
  std::vector<Field> fields;
  fields.reserve(value_->items.size());
  for (const Json& item : value_->items) fields.emplace_back(item, fmt::format("{}[{}]", path_, fields.size()));
  return fields;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  expect(Json::Type::kObject, "an object");
  std::vector<std::pair<std::string, Field>> fields;
  fields.reserve(value_->keys.size());
  for (const std::string& key : value_->keys)
    fields.emplace_back(key, Field(value_->items[fields.size()], fmt::format("{}[{}]", path_, quote(key))));
  return fields;
}

const std::string& Field::text() const {
  expect(Json::Type::kString, "a string");
  return value_->text;
}

bool Field::flag_or(bool fallback) const {
  expect(Json::Type::kBoolean, "true or false");
  return is_null() ? fallback : value_->text == "true";
}

double Field::number_or(double fallback, double least, double most) const {
  expect(Json::Type::kNumber, "a number");
  if (is_null()) return fallback;
  const double number = std::strtod(value_->text.c_str(), nullptr);
  if (!(number >= least && number <= most))
    fail("{} is {}; use a number from {} to {}", path(), quote(value_->text), least, most);
  return number;
}

std::optional<size_t> Field::count(size_t least, size_t most) const {
  if (is_null()) return std::nullopt;
  const double number = number_or(0, static_cast<double>(least), static_cast<double>(most));
  if (number != std::floor(number)) fail("{} is {}; use a whole number", path(), value_->text);
  return static_cast<size_t>(number);
}

}  // namespace millrace
