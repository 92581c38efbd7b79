#include "engine/grammar/pattern.h"

#include <fmt/format.h>

#include <cctype>

#include "engine/text/utf8.h"

namespace millrace {
namespace {

// The library's dot matches line breaks, and it knows only ASCII's blanks.
constexpr std::string_view kDot = R"([^\n\r\u2028\u2029])";
constexpr std::string_view kAnyText = R"([^\n\r]*)";
constexpr std::string_view kBlanks =
    R"(\s\x1c-\x1f\u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff)";

std::string escaped_character(char32_t code) {
  const auto number = static_cast<uint32_t>(code);
  return code <= 0xffff ? fmt::format("\\u{:04x}", number) : fmt::format("\\u{{{:x}}}", number);
}

bool is_known_escape(char letter, bool is_in_class) {
  if (letter == '\\' || letter == '"' || std::string_view("nrtfv").find(letter) != std::string_view::npos)
    return is_in_class;
  return std::ispunct(static_cast<unsigned char>(letter)) != 0 ||
         std::string_view("dDwWsSxu ").find(letter) != std::string_view::npos;
}

// Takes one alternative of the outermost level from `rest`, and anchors it.
std::optional<std::string> take_alternative(std::string_view& rest) {
  std::string whole(rest.starts_with('^') ? "" : kAnyText);
  rest.remove_prefix(rest.starts_with('^') ? 1 : 0);
  bool is_in_class = false;
  for (size_t depth = 0; !rest.empty() && (rest[0] != '|' || depth > 0 || is_in_class);) {
    const Utf8Character next = first_character(rest);
    size_t size_bytes = next.size_bytes;
    if (next.code == '\\') {
      if (rest.size() < 2 || !is_known_escape(rest[1], is_in_class)) return std::nullopt;
      size_bytes = 2;
    } else if (is_in_class) {
      is_in_class = next.code != ']';
    } else if (next.code == '$' && depth == 0 && (rest.size() == 1 || rest[1] == '|')) {
      rest.remove_prefix(1);
      return whole;
    } else if (next.code == '$' || next.code == '^' || next.code == '"' || next.code < ' ' ||
               (rest.starts_with("(?") && !rest.starts_with("(?:"))) {
      return std::nullopt;
    } else {
      is_in_class = next.code == '[';
      if (next.code == '(') ++depth;
      if (next.code == ')' && depth > 0) --depth;
    }
    if (next.code < ' ' || next.code > '~') {
      whole += escaped_character(next.code);
    } else if (rest.starts_with("\\S") && !is_in_class) {
      whole += fmt::format("[^{}]", kBlanks);
    } else if (rest.starts_with("\\s") && is_in_class) {
      whole += kBlanks;
    } else {
      whole += next.code == '.' && !is_in_class ? kDot : rest.substr(0, size_bytes);
    }
    rest.remove_prefix(size_bytes);
  }
  return whole.append(kAnyText);
}

}  // namespace

std::optional<std::string> whole_pattern(std::string_view pattern) {
  std::string whole;
  while (true) {
    const std::optional<std::string> alternative = take_alternative(pattern);
    if (!alternative) return std::nullopt;
    whole += *alternative;
    if (pattern.empty()) return "^(?:" + whole + ")$";
    whole += '|';
    pattern.remove_prefix(1);
  }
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
