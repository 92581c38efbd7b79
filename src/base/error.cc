#include "base/error.h"

#include <system_error>

namespace millrace {

void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(fmt::format("internal error: expected that {}; please report this", invariant));
}

std::optional<std::string> describe_shortage(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return "out of memory; close other programs";
  const auto* refusal = dynamic_cast<const std::system_error*>(&error);
  if (refusal == nullptr || refusal->code() != std::errc::resource_unavailable_try_again) return std::nullopt;
  return "cannot start a thread, for lack of memory or of processes; close other programs, or raise ulimit -u";
}

std::string cause_of(std::string_view message) { return std::string(message.substr(0, message.rfind(';'))); }

std::string remedy_of(std::string_view message) {
  return std::string(message.substr(std::min(message.size(), cause_of(message).size() + 2)));
}

std::string quote(std::string_view text) {
  constexpr size_t kKeptBytes = 200;
  if (text.size() > 2 * kKeptBytes) {
    return quote(text.substr(0, kKeptBytes)) + "..." + quote(text.substr(text.size() - kKeptBytes));
  }
  std::string result = "'";
  const auto byte_at = [&](size_t index) { return index < text.size() ? static_cast<unsigned char>(text[index]) : 0; };
  // Terminals obey U+0080 to U+009F as well.
  const auto starts_high_control = [&](size_t index) { return byte_at(index) == 0xc2 && byte_at(index + 1) >> 5 == 4; };
  for (size_t index = 0; index < text.size(); ++index) {
    const int byte = byte_at(index);
    if (byte < 0x20 || byte == 0x7f || starts_high_control(index) || (index > 0 && starts_high_control(index - 1))) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += text[index];
    }
  }
  return result + "'";
}

std::string quote_path(const std::filesystem::path& path) { return quote(path.native()); }

std::string shell_word(std::string_view text) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
  if (text.find_first_not_of(kPlain) == std::string_view::npos) return std::string(text);
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

std::string describe_errno(int code) { return std::generic_category().message(code); }

}  // namespace millrace
