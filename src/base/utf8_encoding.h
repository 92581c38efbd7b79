#pragma once

#include <string>

namespace millrace {

// Appends the UTF-8 of a Unicode scalar value.
inline void append_character(char32_t code, std::string& text) {
  const int trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(trailing == 0 ? code : (0xff80U >> trailing) | (code >> (6 * trailing)));
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) text += static_cast<char>(0x80 | (code >> shift & 0x3f));
}

}  // namespace millrace
