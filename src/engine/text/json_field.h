#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "engine/text/json.h"

namespace millrace {

// A value in a request, and its path for messages. A missing value is null, and null has no members or items. A value
// of the wrong type is an Error.
class Field {
 public:
  Field(const Json& value, std::string path) : value_(&value), path_(std::move(path)) {}
  static Field absent();

  const Json& value() const { return *value_; }
  std::string_view path() const { return path_.empty() ? "the request" : std::string_view(path_); }
  bool is(Json::Type type) const { return value_->type == type; }
  bool is_null() const { return value_->is_null(); }
  bool has(std::string_view key) const { return value_->find(key) != nullptr; }

  Field required() const;
  [[noreturn]] void fail_type(std::string_view wanted) const;

  Field operator[](std::string_view key) const;
  std::vector<Field> items() const;
  std::vector<std::pair<std::string, Field>> members() const;
  // Empty for null.
  const std::string& text() const;
  bool flag_or(bool fallback) const;
  double number_or(double fallback, double least, double most) const;
  std::optional<size_t> count(size_t least, size_t most = std::numeric_limits<uint32_t>::max()) const;

 private:
  void expect(Json::Type type, std::string_view wanted) const;

  const Json* value_;
  std::string path_;
};

}  // namespace millrace
