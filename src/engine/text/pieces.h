// Splitting text into the pieces that are encoded one by one, by the classes of Unicode characters.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace millrace {

// The classes of K3's splitting pattern, as bits. They overlap.
using CharacterClasses = uint8_t;

// The Han script.
inline constexpr CharacterClasses kHan = 1 << 0;
// Letters and marks outside Han. Those without case are in both.
inline constexpr CharacterClasses kUpper = 1 << 1;
inline constexpr CharacterClasses kLower = 1 << 2;
inline constexpr CharacterClasses kNumeric = 1 << 3;
inline constexpr CharacterClasses kSpace = 1 << 4;
// CR and LF.
inline constexpr CharacterClasses kLineBreak = 1 << 5;
// Neither a letter, a number nor a space.
inline constexpr CharacterClasses kSymbol = 1 << 6;
// May join the word after it: neither a letter, a number nor a line break.
inline constexpr CharacterClasses kWordLead = 1 << 7;

// By Unicode 16.0. A system library's tables would make the ids of a text depend on that library's version.
CharacterClasses classes_of(char32_t code);

// Both take valid UTF-8, run in linear time, and return views that concatenate to `text`.

// The chunks that Moonshot's tokenizer encodes independently. It cuts every 400,000 characters, and every 25,000 within
// a run of whitespace or of anything else.
std::vector<std::string_view> cut_into_chunks(std::string_view text);

enum class SplitPattern : uint8_t { kK3, kQwen };

// The matches of a tokenizer's splitting pattern. No token spans two pieces.
std::vector<std::string_view> split_into_pieces(std::string_view text, SplitPattern pattern = SplitPattern::kK3);

}  // namespace millrace
