// A class of a regular expression, as the characters that it stands for.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace millrace {

class CharacterSet {
 public:
  // Takes one character, escape, dot or class in brackets from the start of `rest`. Nothing if it is not understood.
  // Where dialects disagree, as on blanks, the set has only what all of them match.
  static std::optional<CharacterSet> take(std::string_view& rest);

  // Whether it has one that a JSON string can hold without an escape.
  bool has_plain_character() const;
  // In ASCII, and in a form that the grammar library reads rightly.
  std::string pattern() const;

 private:
  using Range = std::pair<char32_t, char32_t>;

  // They are sorted and merged.
  explicit CharacterSet(std::vector<Range> ranges);

  static std::optional<CharacterSet> take_member(std::string_view& rest, bool is_excluded);
  static std::optional<CharacterSet> take_class(std::string_view& rest);
  CharacterSet complement() const;
  bool is_single() const { return ranges_.size() == 1 && ranges_[0].first == ranges_[0].second; }

  std::vector<Range> ranges_;
};

std::string escaped_character(char32_t code);

}  // namespace millrace
