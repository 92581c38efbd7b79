#pragma once

#include <cstddef>
#include <functional>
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

}  // namespace millrace
