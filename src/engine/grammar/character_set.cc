#include "engine/grammar/character_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr char32_t kLastCharacter = 0x10ffff;

bool is_printable(char32_t code) { return code >= ' ' && code <= '~'; }

std::string spelling_of(char32_t code) {
  if (!is_printable(code)) return escaped_character(code);
  const bool is_special =
      std::string_view(R"(^$.*+?\()[]{}|-)").find(static_cast<char>(code)) != std::string_view::npos;
  return std::string(is_special ? "\\" : "") + static_cast<char>(code);
}

}  // namespace

std::string escaped_character(char32_t code) {
  const auto number = static_cast<uint32_t>(code);
  return code <= 0xffff ? fmt::format("\\u{:04x}", number) : fmt::format("\\u{{{:x}}}", number);
}

CharacterSet::CharacterSet(std::vector<Range> ranges) {
  std::ranges::sort(ranges);
  for (const Range& range : ranges) {
    if (ranges_.empty() || range.first > ranges_.back().second + 1) ranges_.push_back(range);
    ranges_.back().second = std::max(ranges_.back().second, range.second);
  }
}

CharacterSet CharacterSet::complement() const {
  std::vector<Range> gaps;
  char32_t next = 0;
  for (const auto& [first, last] : ranges_) {
    if (first > next) gaps.emplace_back(next, first - 1);
    next = last + 1;
  }
  if (next <= kLastCharacter) gaps.emplace_back(next, kLastCharacter);
  return CharacterSet(gaps);
}

std::optional<CharacterSet> CharacterSet::take_member(std::string_view& rest, bool is_excluded) {
  const auto single = [](char32_t code) { return CharacterSet({{code, code}}); };
  const Utf8Character next = first_character(rest);
  rest.remove_prefix(next.size_bytes);
  if (next.code != '\\') return single(next.code);
  if (rest.empty()) return std::nullopt;
  const auto letter = static_cast<unsigned char>(rest[0]);
  rest.remove_prefix(1);
  if (std::ispunct(letter) != 0 || letter == ' ') return single(letter);
  if (const size_t place = std::string_view("tnvfr").find(static_cast<char>(letter)); place != std::string_view::npos)
    return single(U'\t' + place);
  if (letter == 'x' || letter == 'u') {
    const size_t digits = letter == 'x' ? 2 : 4;
    uint32_t code = 0;
    if (rest.size() < digits ||
        std::from_chars(rest.data(), rest.data() + digits, code, 16).ptr != rest.data() + digits ||
        (code >= 0xd800 && code < 0xe000))
      return std::nullopt;
    rest.remove_prefix(digits);
    return single(code);
  }
  const bool is_opposite = std::isupper(letter) != 0;
  std::vector<Range> ranges;
  if (std::tolower(letter) == 'd') ranges = {{'0', '9'}};
  if (std::tolower(letter) == 'w') ranges = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (std::tolower(letter) == 's') ranges = {{'\t', '\r'}, {' ', ' '}};
  if (std::tolower(letter) == 's' && is_opposite != is_excluded) {
    ranges.insert(ranges.end(), {{0x1c, 0x1f}, {0x2000, 0x200a}, {0x2028, 0x2029}});
    for (const char32_t code : {0x85, 0xa0, 0x1680, 0x202f, 0x205f, 0x3000, 0xfeff}) ranges.emplace_back(code, code);
  }
  if (ranges.empty()) return std::nullopt;
  return is_opposite ? CharacterSet(ranges).complement() : CharacterSet(ranges);
}

std::optional<CharacterSet> CharacterSet::take_class(std::string_view& rest) {
  const bool is_negated = rest.starts_with("[^");
  rest.remove_prefix(is_negated ? 2 : 1);
  std::vector<Range> ranges;
  while (!rest.empty() && rest[0] != ']') {
    const std::optional<CharacterSet> member = take_member(rest, is_negated);
    if (!member) return std::nullopt;
    ranges.insert(ranges.end(), member->ranges_.begin(), member->ranges_.end());
    // Beside a class such as \w, a hyphen stands for itself.
    if (!member->is_single() || rest.size() < 2 || rest[0] != '-' || rest[1] == ']') continue;
    std::string_view after = rest.substr(1);
    const std::optional<CharacterSet> last = take_member(after, is_negated);
    if (!last || !last->is_single()) continue;
    if (last->ranges_[0].first < ranges.back().first) return std::nullopt;
    ranges.back().second = last->ranges_[0].first;
    rest = after;
  }
  if (rest.empty() || ranges.empty()) return std::nullopt;
  rest.remove_prefix(1);
  return is_negated ? CharacterSet(ranges).complement() : CharacterSet(ranges);
}

std::optional<CharacterSet> CharacterSet::take(std::string_view& rest) {
  if (rest[0] == '[') return take_class(rest);
  if (rest[0] != '.') return take_member(rest, false);
  rest.remove_prefix(1);
  return CharacterSet({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}).complement();
}

bool CharacterSet::has_plain_character() const {
  return std::ranges::any_of(ranges_, [](const Range& range) {
    return range.second >= ' ' && (range.first < range.second || (range.first != '"' && range.first != '\\'));
  });
}

std::string CharacterSet::pattern() const {
  if (is_single()) return spelling_of(ranges_[0].first);
  const bool is_negated = ranges_.back().second == kLastCharacter;
  std::vector<Range> ranges = is_negated ? complement().ranges_ : ranges_;
  if (ranges.empty()) return R"([\s\S])";
  // The library would read a digit or a letter after an escape as a part of it, and a caret at the start as negation.
  std::stable_partition(ranges.begin(), ranges.end(), [](const Range& range) { return is_printable(range.first); });
  std::string text = is_negated ? "[^" : "[";
  if (!is_negated && ranges[0].first == '^') text += spelling_of(ranges[0].second > '^' ? U'_' : ranges[1].first);
  for (const auto& [first, last] : ranges) text += spelling_of(first) + (first == last ? "" : "-" + spelling_of(last));
  return text + "]";
}

}  // namespace millrace
