#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <map>

#include "base/error.h"
#include "text/json.h"
#include "text/utf8.h"

namespace millrace {
namespace {

using Type = Json::Type;

struct SyntaxError {
  size_t offset;
  const char* expected;
};

std::string python_float(double value) {
  if (std::isinf(value)) return value < 0 ? "-Infinity" : "Infinity";
  // fmt also picks the shortest digits, and changes to an exponent at the same magnitudes.
  std::string text = fmt::format("{}", value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

// Throws SyntaxError, or Error at a limit.
class Reader {
 public:
  Reader(std::string_view text, std::string_view source) : text_(text), source_(source) {}

  Json read_document() {
    Json value = read_value(0);
    skip_space();
    if (at_ < text_.size()) expected("the end of the text");
    return value;
  }

  std::vector<JsonMember> read_members_as_written() {
    allows_control_characters_ = true;
    if (!take_after_space("{")) expected("an object");
    std::vector<JsonMember> members;
    read_list("}", [&] {
      std::string key = read_key();
      skip_space();
      const size_t start = at_;
      Json value = read_value(0);
      if (value.type != Type::kString) value.text = text_.substr(start, at_ - start);
      members.push_back({std::move(key), value.type, std::move(value.text)});
    });
    return members;
  }

 private:
  [[noreturn]] void expected(const char* what) const { throw SyntaxError{at_, what}; }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool take(std::string_view literal) {
    if (!text_.substr(at_).starts_with(literal)) return false;
    at_ += literal.size();
    return true;
  }

  bool take_after_space(std::string_view literal) {
    skip_space();
    return take(literal);
  }

  template <typename ReadItem>
  void read_list(std::string_view closer, ReadItem read_item) {
    if (take_after_space(closer)) return;
    do {
      read_item();
    } while (take_after_space(","));
    if (!take(closer)) expected("a comma or a closing bracket");
  }

  Json read_value(size_t depth) {
    if (++values_ > kMaxJsonValues) fail("{} holds more than {} JSON values; shorten it", source_, kMaxJsonValues);
    if (take_after_space("\"")) return {Type::kString, read_string()};
    if (take("[")) return read_array(deeper(depth));
    if (take("{")) return read_object(deeper(depth));
    if (take("null")) return {};
    for (const char* word : {"true", "false"}) {
      if (take(word)) return {Type::kBoolean, word};
    }
    return {Type::kNumber, read_number()};
  }

  size_t deeper(size_t depth) const {
    if (depth == kMaxJsonDepth) fail("{} nests JSON more than {} levels deep; flatten it", source_, kMaxJsonDepth);
    return depth + 1;
  }

  Json read_array(size_t depth) {
    Json array{Type::kArray};
    read_list("]", [&] { array.items.push_back(read_value(depth)); });
    return array;
  }

  Json read_object(size_t depth) {
    Json object{Type::kObject};
    // Ordered, since keys could be chosen to collide in a hash table.
    std::map<std::string, size_t> places;
    read_list("}", [&] {
      const auto [place, is_new] = places.emplace(read_key(), object.keys.size());
      if (is_new) {
        object.keys.push_back(place->first);
        object.items.emplace_back();
      }
      object.items[place->second] = read_value(depth);
    });
    return object;
  }

  std::string read_key() {
    if (!take_after_space("\"")) expected("a key in double quotes");
    std::string key = read_string();
    if (!take_after_space(":")) expected("a colon");
    return key;
  }

  // After the opening quote.
  std::string read_string() {
    std::string value;
    while (at_ < text_.size()) {
      const char character = text_[at_];
      if (static_cast<unsigned char>(character) < 0x20 && !allows_control_characters_) {
        expected("an escape in place of a control character");
      }
      ++at_;
      if (character == '"') return value;
      if (character == '\\') {
        append_character(read_escape(), value);
      } else {
        value += character;
      }
    }
    expected("a closing quote");
  }

  // After the backslash.
  char32_t read_escape() {
    constexpr std::string_view kLetters = "\"\\/nrtbf";
    constexpr std::u32string_view kMeanings = U"\"\\/\n\r\t\b\f";
    for (size_t index = 0; index < kLetters.size(); ++index) {
      if (take(kLetters.substr(index, 1))) return kMeanings[index];
    }
    if (!take("u")) expected("an escape");
    const char32_t unit = read_utf16_unit();
    if (unit < 0xd800 || unit > 0xdfff) return unit;
    const size_t after_unit = at_;
    if (unit < 0xdc00 && take("\\u")) {
      const char32_t low = read_utf16_unit();
      if (low >= 0xdc00 && low <= 0xdfff) return 0x10000 + ((unit & 0x3ff) << 10 | (low & 0x3ff));
    }
    at_ = after_unit;
    return kReplacementCharacter;
  }

  char32_t read_utf16_unit() {
    const std::string_view digits = text_.substr(at_, 4);
    uint32_t unit = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - digits.data() != 4) expected("four hexadecimal digits");
    at_ += 4;
    return unit;
  }

  std::string read_number() {
    for (const char* word : {"NaN", "Infinity", "-Infinity"}) {
      if (take(word)) return word;
    }
    const size_t start = at_;
    take("-");
    if (!take("0")) skip_digits("a value");
    const size_t integer_end = at_;
    if (take(".")) skip_digits("a digit");
    if (take("e") || take("E")) {
      if (!take("+")) take("-");
      skip_digits("a digit");
    }
    const std::string written(text_.substr(start, at_ - start));
    if (at_ > integer_end) return python_float(std::strtod(written.c_str(), nullptr));
    return written == "-0" ? "0" : written;
  }

  void skip_digits(const char* expectation) {
    const size_t end = std::min(text_.find_first_not_of("0123456789", at_), text_.size());
    if (end == at_) expected(expectation);
    at_ = end;
  }

  std::string_view text_;
  std::string_view source_;
  bool allows_control_characters_ = false;
  size_t at_ = 0;
  size_t values_ = 0;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (const auto offset = find_invalid_utf8(text)) {
    fail("{} is not valid UTF-8 at byte {}; convert it to UTF-8", source, *offset);
  }
  try {
    return Reader(text, source).read_document();
  } catch (const SyntaxError& error) {
    const std::string_view before = text.substr(0, error.offset);
    fail("{} is not valid JSON: expected {} on line {}, at byte {}; correct or replace it", source, error.expected,
         std::count(before.begin(), before.end(), '\n') + 1, error.offset);
  }
}

bool is_json(std::string_view text) {
  try {
    parse_json(text, "the text");
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::optional<std::vector<JsonMember>> split_json_object(std::string_view text, std::string_view source) {
  try {
    return Reader(text, source).read_members_as_written();
  } catch (const SyntaxError&) {
    return std::nullopt;
  }
}

}  // namespace millrace
