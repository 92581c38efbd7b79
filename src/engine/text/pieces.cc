#include "engine/text/pieces.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <optional>
#include <span>

#include "engine/text/utf8.h"

namespace millrace {
namespace {

// Groups of general categories, named as in the generated table.
constexpr CharacterClasses U = kUpper;                                 // Lu, Lt
constexpr CharacterClasses L = kLower;                                 // Ll
constexpr CharacterClasses C = kUpper | kLower;                        // Lm, Lo
constexpr CharacterClasses M = kUpper | kLower | kSymbol | kWordLead;  // Mn, Mc, Me
constexpr CharacterClasses N = kNumeric;                               // Nd, Nl, No
constexpr CharacterClasses O = kSymbol | kWordLead;                    // All others

// Lasts until the next one begins.
struct CategoryRun {
  char32_t first;
  CharacterClasses classes;
};

constexpr CategoryRun kCategoryRuns[] = {
#include "engine/text/category_table.inc"
};

struct Range {
  char32_t first;
  char32_t last;
};

constexpr Range kSpaceRanges[] = {{0x09, 0x0d},     {0x20, 0x20},     {0x85, 0x85},     {0xa0, 0xa0},
                                  {0x1680, 0x1680}, {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f},
                                  {0x205f, 0x205f}, {0x3000, 0x3000}};

// The Script property, not Script_Extensions.
constexpr Range kHanRanges[] = {{0x2e80, 0x2e99},   {0x2e9b, 0x2ef3},   {0x2f00, 0x2fd5},   {0x3005, 0x3005},
                                {0x3007, 0x3007},   {0x3021, 0x3029},   {0x3038, 0x303b},   {0x3400, 0x4dbf},
                                {0x4e00, 0x9fff},   {0xf900, 0xfa6d},   {0xfa70, 0xfad9},   {0x16fe2, 0x16fe3},
                                {0x16ff0, 0x16ff1}, {0x20000, 0x2a6df}, {0x2a700, 0x2b739}, {0x2b740, 0x2b81d},
                                {0x2b820, 0x2cea1}, {0x2ceb0, 0x2ebe0}, {0x2ebf0, 0x2ee5d}, {0x2f800, 0x2fa1d},
                                {0x30000, 0x3134a}, {0x31350, 0x323af}};

constexpr bool contains(std::span<const Range> sorted_ranges, char32_t code) {
  for (const Range& range : sorted_ranges) {
    if (code <= range.last) return code >= range.first;
  }
  return false;
}

constexpr CharacterClasses look_up(char32_t code) {
  if (code == '\r' || code == '\n') return kSpace | kLineBreak;
  if (contains(kSpaceRanges, code)) return kSpace | kWordLead;
  const auto* next_run = std::upper_bound(std::begin(kCategoryRuns), std::end(kCategoryRuns), code,
                                          [](char32_t value, const CategoryRun& run) { return value < run.first; });
  const CharacterClasses classes = std::prev(next_run)->classes;
  return contains(kHanRanges, code) ? (classes & ~(kUpper | kLower)) | kHan : classes;
}

constexpr auto kAsciiClasses = [] {
  std::array<CharacterClasses, 128> classes{};
  for (char32_t code = 0; code < classes.size(); ++code) classes[code] = look_up(code);
  return classes;
}();

}  // namespace

CharacterClasses classes_of(char32_t code) { return code < kAsciiClasses.size() ? kAsciiClasses[code] : look_up(code); }

namespace {

constexpr size_t kSliceCharacters = 400'000;
constexpr size_t kRunCharacters = 25'000;
constexpr size_t kDigitsPerPiece = 3;
constexpr char32_t kLongS = 0x17f;

// Python's str.isspace also counts the four information separators.
bool is_python_space(char32_t code) { return (classes_of(code) & kSpace) != 0 || (code >= 0x1c && code <= 0x1f); }

// Exact only where the result is ASCII.
char32_t fold_case(char32_t code) {
  if (code == kLongS) return 's';
  return code >= 'A' && code <= 'Z' ? code - 'A' + 'a' : code;
}

// Gives what a backtracking engine gives for these alternatives, in terms of the classes in pieces.h:
//
//   Han+
//   WordLead? Upper* Lower+ contraction?
//   WordLead? Upper+ Lower* contraction?
//   Number{1,3}
//   ' '? Symbol+ LineBreak*
//   Space* LineBreak+  |  Space+ (not before a non-space)  |  Space+
//
// Qwen's pattern has these in place of the first four:  contraction  |  WordLead? Letter+  |  Number
//
// Positions count characters.
class Splitter {
 public:
  explicit Splitter(std::string_view text) : text_(text) {
    characters_.reserve(text.size() + 1);
    for (size_t offset = 0; offset < text.size();) {
      const Utf8Character character = first_character(text.substr(offset));
      characters_.push_back({offset, character.code, classes_of(character.code)});
      offset += character.size_bytes;
    }
    // Being in no class, this ends every run.
    characters_.push_back({text.size(), 0, 0});
  }

  std::vector<std::string_view> split(SplitPattern pattern) const {
    std::vector<std::string_view> pieces;
    for (size_t start = 0; !at_end(start);) {
      const size_t end = pattern == SplitPattern::kK3 ? piece_end(start) : qwen_piece_end(start);
      pieces.push_back(text_.substr(characters_[start].offset, characters_[end].offset - characters_[start].offset));
      start = end;
    }
    return pieces;
  }

 private:
  struct Character {
    size_t offset;
    char32_t code;
    CharacterClasses classes;
  };

  bool at_end(size_t at) const { return at + 1 == characters_.size(); }
  bool is(size_t at, CharacterClasses wanted) const { return (characters_[at].classes & wanted) != 0; }

  size_t skip(size_t at, CharacterClasses wanted) const {
    while (is(at, wanted)) ++at;
    return at;
  }

  std::optional<size_t> after_last(size_t start, size_t end, CharacterClasses wanted) const {
    for (; end > start; --end) {
      if (is(end - 1, wanted)) return end;
    }
    return std::nullopt;
  }

  size_t piece_end(size_t start) const {
    if (is(start, kHan)) return skip(start, kHan);
    if (const auto end = word_end(start)) return skip_contraction(*end);
    if (is(start, kNumeric)) return number_end(start);
    return gap_end(start);
  }

  size_t qwen_piece_end(size_t start) const {
    if (const size_t end = skip_contraction(start); end > start) return end;
    const size_t letters = is(start, kWordLead) ? start + 1 : start;
    size_t end = letters;
    while (!at_end(end) && !is(end, kSymbol | kNumeric | kSpace)) ++end;
    if (end > letters) return end;
    return is(start, kNumeric) ? start + 1 : gap_end(start);
  }

  size_t gap_end(size_t start) const {
    const size_t symbols = characters_[start].code == ' ' ? start + 1 : start;
    if (is(symbols, kSymbol)) return skip(skip(symbols, kSymbol), kLineBreak);
    return space_end(start);
  }

  std::optional<size_t> word_end(size_t start) const {
    const size_t letters = is(start, kWordLead) ? start + 1 : start;
    const size_t upper_end = skip(letters, kUpper);
    if (is(upper_end, kLower)) return skip(upper_end, kLower);
    // Searching back to `start` lets a leading mark be a word by itself.
    if (const auto end = after_last(start, upper_end, kLower)) return end;
    if (upper_end > letters) return upper_end;
    return std::nullopt;
  }

  size_t skip_contraction(size_t at) const {
    if (characters_[at].code != '\'') return at;
    for (const std::u32string_view ending : {U"s", U"t", U"re", U"ve", U"m", U"ll", U"d"}) {
      size_t matched = 0;
      while (matched < ending.size() && fold_case(characters_[at + 1 + matched].code) == ending[matched]) ++matched;
      if (matched == ending.size()) return at + 1 + matched;
    }
    return at;
  }

  size_t number_end(size_t start) const {
    size_t end = start;
    while (end - start < kDigitsPerPiece && is(end, kNumeric)) ++end;
    return end;
  }

  size_t space_end(size_t start) const {
    const size_t end = skip(start, kSpace);
    if (const auto line_end = after_last(start, end, kLineBreak)) return *line_end;
    return end - start > 1 && !at_end(end) ? end - 1 : end;
  }

  std::string_view text_;
  std::vector<Character> characters_;
};

}  // namespace

std::vector<std::string_view> cut_into_chunks(std::string_view text) {
  std::vector<std::string_view> chunks;
  size_t chunk_start = 0;
  size_t run_characters = 0;
  bool run_is_space = false;
  for (size_t offset = 0, index = 0; offset < text.size(); ++index) {
    const Utf8Character character = first_character(text.substr(offset));
    const bool is_space = is_python_space(character.code);
    if (is_space != run_is_space) run_characters = 0;
    if (run_characters == kRunCharacters || (index > 0 && index % kSliceCharacters == 0)) {
      chunks.push_back(text.substr(chunk_start, offset - chunk_start));
      chunk_start = offset;
      run_characters = 0;
    }
    run_is_space = is_space;
    ++run_characters;
    offset += character.size_bytes;
  }
  if (!text.empty()) chunks.push_back(text.substr(chunk_start));
  return chunks;
}

std::vector<std::string_view> split_into_pieces(std::string_view text, SplitPattern pattern) {
  return Splitter(text).split(pattern);
}

}  // namespace millrace
