#include "base/base64.h"

#include <openssl/evp.h>

#include "base/units.h"

namespace millrace {

std::string to_base64(std::string_view bytes) {
  std::string digits(4 * divide_up(bytes.size(), 3) + 1, '\0');
  digits.resize(EVP_EncodeBlock(reinterpret_cast<uint8_t*>(digits.data()),
                                reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size())));
  return digits;
}

std::optional<std::string> from_base64(std::string_view digits) {
  // OpenSSL takes padding anywhere for zeros, and skips what it counts as blank at the ends.
  const size_t padding = digits.ends_with("==") ? 2 : digits.ends_with('=') ? 1 : 0;
  if (digits.size() % 4 != 0 || digits.find('=') < digits.size() - padding) return std::nullopt;
  std::string bytes(digits.size() / 4 * 3, '\0');
  const int count = EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                                    reinterpret_cast<const uint8_t*>(digits.data()), static_cast<int>(digits.size()));
  if (count != std::ssize(bytes)) return std::nullopt;
  bytes.resize(bytes.size() - padding);
  return bytes;
}

std::optional<std::string> from_inline_data(std::string_view text) {
  text = trimmed(text);
  if (lower_case(text.substr(0, 5)) == "data:") text.remove_prefix(text.find(',') + 1);
  std::string digits;
  digits.reserve(text.size() + 3);
  for (const char digit : text) {
    if (digit != ' ' && digit != '\r' && digit != '\n') digits += digit == '-' ? '+' : digit == '_' ? '/' : digit;
  }
  digits.resize(round_up(digits.size(), 4), '=');
  return from_base64(digits);
}

}  // namespace millrace
