#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace millrace {

// Both take valid UTF-8, run in linear time, and return views that concatenate to `text`.

// The chunks that Moonshot's tokenizer encodes independently. It cuts every 400,000 characters, and every 25,000 within
// a run of whitespace or of anything else.
std::vector<std::string_view> cut_into_chunks(std::string_view text);

enum class SplitPattern : uint8_t { kK3, kQwen };

// The matches of a tokenizer's splitting pattern. No token spans two pieces.
std::vector<std::string_view> split_into_pieces(std::string_view text, SplitPattern pattern = SplitPattern::kK3);

}  // namespace millrace
