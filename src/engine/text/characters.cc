#include "engine/text/characters.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <span>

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

}  // namespace millrace
