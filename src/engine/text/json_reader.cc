#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <map>
#include <utility>

#include "base/error.h"
#include "engine/text/json.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

using Type = Json::Type;

struct SyntaxError {
  const char* expected;
};

[[noreturn]] void fail_not_utf8(std::string_view source, size_t offset) {
  fail("{} is not valid UTF-8 at byte {}; convert it to UTF-8", source, offset);
}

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
  Reader(std::function<std::string()> next_part, std::function<void(const JsonGrowth&)> on_growth,
         std::string_view source)
      : source_(source), next_part_(std::move(next_part)), on_growth_(std::move(on_growth)) {
    take("\xef\xbb\xbf");
  }

  Json read_document() try {
    Json value = read_value(0);
    skip_space();
    if (has_bytes(1)) expected("the end of the text");
    report_growth();
    return value;
  } catch (const SyntaxError& error) {
    fail("{} is not valid JSON: expected {} on line {}, at byte {}; correct or replace it", source_, error.expected,
         line(), offset());
  }

  // Needs the whole text.
  std::vector<JsonMember> read_members_as_written(size_t most_members) {
    is_splitting_ = true;
    if (!take_after_space("{")) expected("an object");
    std::vector<JsonMember> members;
    read_list("}", [&] {
      std::string key = read_key();
      skip_space();
      const size_t start = at_;
      Json value = read_value(0);
      if (value.type != Type::kString) value.text = text_.substr(start, at_ - start);
      if (members.size() < most_members) members.push_back({std::move(key), value.type, std::move(value.text)});
    });
    return members;
  }

 private:
  static constexpr size_t kItemsPerReport = 256;
  static constexpr size_t kLongestEscapeBytes = 12;
  static constexpr size_t kLongestCharacterBytes = 4;

  [[noreturn]] static void expected(const char* what) { throw SyntaxError{what}; }

  size_t offset() const { return dropped_bytes_ + at_; }
  size_t line() const { return 1 + dropped_lines_ + std::count(text_.begin(), text_.begin() + at_, '\n'); }

  void report_growth() {
    if (!on_growth_) return;
    const size_t item_bytes = offset() - space_bytes_;
    on_growth_({member_, std::exchange(unreported_items_, 0), item_bytes - std::exchange(reported_bytes_, item_bytes),
                item_bytes - bytes_before_item_, last_list_items_});
  }

  void count_item() {
    bytes_before_item_ = offset() - space_bytes_;
    if (++unreported_items_ == kItemsPerReport) report_growth();
  }

  // Reads further parts if need be, and then drops what lies before at_.
  bool has_bytes(size_t count) {
    while (text_.size() - at_ < count && next_part_) {
      report_growth();
      const std::string part = next_part_();
      if (part.empty()) {
        next_part_ = nullptr;
        break;
      }
      dropped_lines_ = line() - 1;
      dropped_bytes_ += at_;
      text_ = held_.erase(0, std::exchange(at_, 0)).append(part);
    }
    return text_.size() - at_ >= count;
  }

  // The bytes that are at hand, up to the first that is not wanted.
  template <typename IsWanted>
  std::string_view take_run(IsWanted is_wanted) {
    has_bytes(1);
    const size_t start = at_;
    while (at_ < text_.size() && is_wanted(static_cast<unsigned char>(text_[at_]))) ++at_;
    return text_.substr(start, at_ - start);
  }

  void skip_space() {
    const auto is_space = [](unsigned char byte) {
      return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
    };
    while (const size_t count = take_run(is_space).size()) space_bytes_ += count;
  }

  bool take(std::string_view literal) {
    if (!has_bytes(literal.size()) || !text_.substr(at_).starts_with(literal)) return false;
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
    count_item();
    if (take_after_space("\"")) return {Type::kString, read_string()};
    if (take("[")) return read_array(deeper(depth));
    if (take("{")) return read_object(deeper(depth));
    if (take("null")) return {};
    if (!is_splitting_ && has_bytes(kLongestCharacterBytes) &&
        first_character(text_.substr(at_)).status != Utf8Character::Status::kValid)
      fail_not_utf8(source_, offset());  // As a file in UTF-16 begins.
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
    read_list("]", [&] {
      Json item = read_value(depth);
      if (!is_splitting_) array.items.push_back(std::move(item));
      last_list_items_ = array.items.size();
    });
    return array;
  }

  Json read_object(size_t depth) {
    Json object{Type::kObject};
    // Ordered, since keys could be chosen to collide in a hash table.
    std::map<std::string, size_t> places;
    read_list("}", [&] {
      if (depth == 1) enter_member("");
      std::string key = read_key();
      if (is_splitting_) return static_cast<void>(read_value(depth));
      if (depth == 1) enter_member(key);
      const auto [place, is_new] = places.emplace(std::move(key), object.keys.size());
      if (is_new) {
        object.keys.push_back(place->first);
        object.items.emplace_back();
      }
      object.items[place->second] = read_value(depth);
    });
    return object;
  }

  void enter_member(std::string_view key) {
    report_growth();
    member_ = key;
    last_list_items_ = 0;
    bytes_before_item_ = reported_bytes_;
  }

  std::string read_key() {
    count_item();
    if (!take_after_space("\"")) expected("a key in double quotes");
    std::string key = read_string();
    if (!take_after_space(":")) expected("a colon");
    return key;
  }

  // After the opening quote.
  std::string read_string() {
    std::string value;
    while (true) {
      value += take_run([](unsigned char byte) { return byte >= 0x20 && byte < 0x80 && byte != '"' && byte != '\\'; });
      if (take("\"")) return value;
      if (take("\\")) {
        append_character(read_escape(), value);
      } else {
        value += read_character();
      }
    }
  }

  std::string_view read_character() {
    if (!has_bytes(kLongestCharacterBytes) && !has_bytes(1)) expected("a closing quote");
    const Utf8Character character = first_character(text_.substr(at_));
    if (!is_splitting_ && character.status != Utf8Character::Status::kValid) fail_not_utf8(source_, offset());
    if (!is_splitting_ && character.code < 0x20) expected("an escape in place of a control character");
    return text_.substr(std::exchange(at_, at_ + character.size_bytes), character.size_bytes);
  }

  // After the backslash.
  char32_t read_escape() {
    constexpr std::string_view kLetters = "\"\\/nrtbf";
    constexpr std::u32string_view kMeanings = U"\"\\/\n\r\t\b\f";
    has_bytes(kLongestEscapeBytes);  // So that it can step back.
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
    std::string written;
    const auto copy = [&](std::string_view literal) {
      const bool is_there = take(literal);
      if (is_there) written += literal;
      return is_there;
    };
    copy("-");
    if (!copy("0")) copy_digits("a value", written);
    const size_t integer_bytes = written.size();
    if (copy(".")) copy_digits("a digit", written);
    if (copy("e") || copy("E")) {
      if (!copy("+")) copy("-");
      copy_digits("a digit", written);
    }
    if (written.size() > integer_bytes) return python_float(std::strtod(written.c_str(), nullptr));
    if (written == "-0") written = "0";
    return written;
  }

  void copy_digits(const char* expectation, std::string& written) {
    const auto is_digit = [](unsigned char byte) { return byte >= '0' && byte <= '9'; };
    const size_t earlier_bytes = written.size();
    for (std::string_view digits; !(digits = take_run(is_digit)).empty();) written += digits;
    if (written.size() == earlier_bytes) expected(expectation);
  }

  std::string_view text_;  // All of it, or what is at hand.
  std::string_view source_;
  bool is_splitting_ = false;  // Strings may hold any bytes, and arrays and objects are only checked.
  size_t at_ = 0;
  size_t values_ = 0;

  // For a text that comes in parts.
  std::function<std::string()> next_part_;
  std::string held_;
  size_t dropped_bytes_ = 0;
  size_t dropped_lines_ = 0;

  // For its reports.
  std::function<void(const JsonGrowth&)> on_growth_;
  std::string member_;
  size_t unreported_items_ = 0;
  size_t space_bytes_ = 0;
  size_t reported_bytes_ = 0;
  size_t bytes_before_item_ = 0;
  size_t last_list_items_ = 0;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (const auto offset = find_invalid_utf8(text)) fail_not_utf8(source, *offset);
  return Reader(text, source).read_document();
}

Json parse_json_parts(const std::function<std::string()>& next_part,
                      const std::function<void(const JsonGrowth&)>& on_growth, std::string_view source) {
  return Reader(next_part, on_growth, source).read_document();
}

bool is_json(std::string_view text) {
  try {
    parse_json(text, "the text");
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::optional<std::vector<JsonMember>> split_json_object(std::string_view text, std::string_view source,
                                                         size_t most_members) {
  try {
    return Reader(text, source).read_members_as_written(most_members);
  } catch (const SyntaxError&) {
    return std::nullopt;
  }
}

}  // namespace millrace
