#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace millrace {

inline constexpr char32_t kReplacementCharacter = 0xfffd;

struct Utf8Character {
  enum class Status { kValid, kInvalid, kIncomplete };

  Status status;
  // kReplacementCharacter unless valid.
  char32_t code;
  // At least 1. Unless valid, the bytes that one replacement character stands for.
  size_t size_bytes;
};

// `bytes` must not be empty.
Utf8Character first_character(std::string_view bytes);

// The offset of the first byte that begins no valid character.
std::optional<size_t> find_invalid_utf8(std::string_view bytes);

// Turns bytes that arrive in arbitrary portions into valid UTF-8. Each maximal invalid subsequence becomes U+FFFD.
class Utf8Stream {
 public:
  // The text that is now certain. At most 3 bytes are held back.
  std::string push(std::string_view bytes);
  // U+FFFD if a character was left incomplete. The stream can then be used again.
  std::string finish();

 private:
  std::string held_;
};

}  // namespace millrace
