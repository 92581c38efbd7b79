#include "engine/text/json_field.h"

#include <cmath>
#include <cstdlib>

#include "base/error.h"

namespace millrace {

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
