#include "engine/grammar/pattern.h"

#include <algorithm>
#include <vector>

#include "base/units.h"
#include "engine/grammar/character_set.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr std::string_view kAnyText = R"([^\n\r]*)";

// Takes a quantifier. Returns how many copies the library may make of what it follows.
std::optional<size_t> take_quantifier(std::string_view& rest, std::string& whole) {
  const size_t size_bytes = rest[0] == '{' ? rest.find('}') + 1 : 1;
  if (size_bytes == 0) return std::nullopt;
  size_t copies = 1;
  if (rest[0] == '{') {
    const std::string_view counts = rest.substr(1, size_bytes - 2);
    const size_t comma = counts.find(',');
    const std::optional<size_t> least = parse_whole<size_t>(counts.substr(0, comma));
    if (!least) return std::nullopt;
    copies = comma < counts.size() - 1 ? parse_whole<size_t>(counts.substr(comma + 1)).value_or(SIZE_MAX) : *least;
    if (copies < *least || copies > kMaxRepeatedCharacters + 1) return std::nullopt;
  }
  whole += rest.substr(0, size_bytes);
  rest.remove_prefix(size_bytes);
  // Laziness changes nothing in a match of the whole.
  if (rest.starts_with('?')) rest.remove_prefix(1);
  return copies;
}

// Takes one alternative of the outermost level from `rest`, and adds it with its anchors.
bool take_alternative(std::string_view& rest, WholePattern& whole) {
  whole.text += rest.starts_with('^') ? "" : kAnyText;
  rest.remove_prefix(rest.starts_with('^') ? 1 : 0);
  size_t characters = 0;             // With every repetition written out.
  std::vector<size_t> group_starts;  // The characters before each open group.
  std::optional<size_t> last_start;  // And before what a quantifier would repeat.
  while (!rest.empty() && (rest[0] != '|' || !group_starts.empty())) {
    const char next = rest[0];
    const std::optional<size_t> repeated = std::exchange(last_start, std::nullopt);
    if (next == '$' && group_starts.empty() && (rest.size() == 1 || rest[1] == '|')) {
      rest.remove_prefix(1);
      return true;
    }
    if (next == '$' || next == '^' || (next == ')' && group_starts.empty())) return false;
    if (next == '(' || next == ')' || next == '|') {
      if (next == '(') group_starts.push_back(characters);
      if (next == ')') {
        last_start = group_starts.back();
        group_starts.pop_back();
      }
      if (group_starts.size() > kMaxPatternDepth) return false;
      whole.text += next;
      rest.remove_prefix(rest.starts_with("(?:") ? 3 : 1);
    } else if (std::string_view("*+?{").find(next) != std::string_view::npos) {
      const std::optional<size_t> copies = take_quantifier(rest, whole.text);
      if (!repeated || !copies) return false;
      const size_t added = std::max<size_t>(characters - *repeated, 1) * (std::max<size_t>(*copies, 1) - 1);
      characters += added;
      whole.repeated_characters += added;
      if (whole.repeated_characters > kMaxRepeatedCharacters) return false;
    } else {
      const std::optional<CharacterSet> set = CharacterSet::take(rest);
      if (!set || !set->has_plain_character()) return false;
      whole.text += set->pattern();
      last_start = characters++;
    }
  }
  whole.text += kAnyText;
  return group_starts.empty();
}

}  // namespace

std::optional<WholePattern> whole_pattern(std::string_view pattern) {
  WholePattern whole{"^(?:"};
  while (take_alternative(pattern, whole)) {
    whole.text += pattern.empty() ? ")$" : "|";
    if (pattern.empty()) return whole;
    pattern.remove_prefix(1);
  }
  return std::nullopt;
}

std::optional<std::string> format_pattern(std::string_view format) {
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  const std::string date = R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8]))"
                           R"(|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(\d\d)" +
                           fourth + "|" + fourth + "00)-02-29)";
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+\-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == "date") return "^" + date + "$";
  if (format == "time") return "^" + time + "$";
  if (format == "date-time") return "^" + date + "T" + time + "$";
  if (format == "ipv4") return "^" + byte + R"((\.)" + byte + "){3}$";
  return std::nullopt;
}

std::string literal_pattern(std::string_view text) {
  std::string pattern;
  for (Utf8Character next{}; !text.empty(); text.remove_prefix(next.size_bytes)) {
    next = first_character(text);
    pattern += escaped_character(next.code);
  }
  return pattern;
}

}  // namespace millrace
