#include "engine/text/utf8.h"

#include <cstdint>

namespace millrace {

using Status = Utf8Character::Status;

Utf8Character first_character(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Status::kValid, lead, 1};
  if (lead < 0xc2 || lead > 0xf4) return {Status::kInvalid, kReplacementCharacter, 1};

  const size_t size_bytes = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  char32_t code = lead & (0x7fU >> size_bytes);
  for (size_t at = 1; at < size_bytes; ++at) {
    if (at == bytes.size()) return {Status::kIncomplete, kReplacementCharacter, at};
    const auto byte = static_cast<uint8_t>(bytes[at]);
    if (byte < lowest || byte > highest) return {Status::kInvalid, kReplacementCharacter, at};
    code = code << 6 | (byte & 0x3fU);
    lowest = 0x80;
    highest = 0xbf;
  }
  return {Status::kValid, code, size_bytes};
}

std::optional<size_t> find_invalid_utf8(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size();) {
    const Utf8Character character = first_character(bytes.substr(at));
    if (character.status != Status::kValid) return at;
    at += character.size_bytes;
  }
  return std::nullopt;
}

std::string Utf8Stream::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const Utf8Character character = first_character(rest);
    if (character.status == Status::kIncomplete) break;
    append_character(character.code, text);
    rest.remove_prefix(character.size_bytes);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() {
  std::string text;
  if (!held_.empty()) append_character(kReplacementCharacter, text);
  held_.clear();
  return text;
}

}  // namespace millrace
