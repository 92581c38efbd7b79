// JSON as the chat format needs it, and reading a request's fields with errors that name them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

inline constexpr size_t kMaxJsonDepth = 128;
inline constexpr size_t kMaxJsonValues = 2'000'000;

// JSON as Python's json module reads and writes it, because that spelling is part of K3's prompt. General libraries
// round big integers, refuse NaN and forget how a value was written.
struct Json {
  enum class Type { kNull, kBoolean, kNumber, kString, kArray, kObject };

  Type type = Type::kNull;
  // A string's value, or how Python prints a boolean or a number.
  std::string text;
  // An array's items, or an object's values.
  std::vector<Json> items;
  // An object's keys: one for each item, in the given order, none repeated.
  std::vector<std::string> keys;

  static Json string(std::string text) { return {Type::kString, std::move(text)}; }
  static Json boolean(bool value) { return {Type::kBoolean, value ? "true" : "false"}; }
  static Json array(std::vector<Json> items) { return {Type::kArray, "", std::move(items)}; }
  // Null values are left out.
  static Json object(std::vector<std::pair<std::string, Json>> members = {});

  // The object must not have that key yet.
  void add(std::string key, Json value);
  bool is_null() const { return type == Type::kNull; }
  // These search linearly. Only an object has members.
  const Json* find(std::string_view key) const;
  // Null for a missing member.
  const Json& operator[](std::string_view key) const;
};

// "null", "boolean", "number", "string", "array" or "object".
std::string_view name_of(Json::Type type);

// A repeated key keeps its first place and its last value. Half a surrogate pair becomes U+FFFD. `source` names the
// text in an Error.
Json parse_json(std::string_view text, std::string_view source);

// What has been read of a document since the last report.
struct JsonGrowth {
  std::string_view member;     // The key of the outermost object's member that it belongs to, if any.
  size_t items = 0;            // Values and keys.
  size_t bytes = 0;            // As written, without the space between items.
  size_t last_item_bytes = 0;  // All so far of the string or number that is being read.
  size_t last_list_items = 0;  // All so far of the array that last grew within this member.
};

// The same for a text that comes in parts, of which the last is empty, and that may begin with a byte-order mark. Only
// the part at hand is held. `on_growth` is called for each part and every few hundred items, and may throw.
Json parse_json_parts(const std::function<std::string()>& next_part,
                      const std::function<void(const JsonGrowth&)>& on_growth, std::string_view source);

// Whether parse_json accepts it.
bool is_json(std::string_view text);

struct JsonMember {
  std::string key;
  Json::Type type;
  // A string's value; anything else exactly as it was written.
  std::string text;
};

// The members of the object that `text` begins with, repeated keys included, or nothing if it begins with none. Strings
// may hold raw control characters. Passing a limit is still an Error. Those after `most_members` are left out.
std::optional<std::vector<JsonMember>> split_json_object(std::string_view text, std::string_view source,
                                                         size_t most_members = kMaxJsonValues);

// json.dumps(value, ensure_ascii=False)
std::string spaced_json(const Json& value);
// json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
std::string sorted_compact_json(const Json& value);
// What stands between the quotes of a JSON string.
std::string escape_json(std::string_view text);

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
