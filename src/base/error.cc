#include "base/error.h"

#include <system_error>

namespace millrace {

void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(fmt::format("internal error: expected that {}; please report this", invariant));
}

std::string quote(std::string_view text) {
  constexpr size_t kKeptBytes = 200;
  if (text.size() > 2 * kKeptBytes) {
    return quote(text.substr(0, kKeptBytes)) + "..." + quote(text.substr(text.size() - kKeptBytes));
  }
  std::string result = "'";
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte < 0x20 || byte == 0x7f) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += character;
    }
  }
  return result + "'";
}

std::string quote_path(const std::filesystem::path& path) { return quote(path.native()); }

std::string describe_errno(int code) { return std::generic_category().message(code); }

}  // namespace millrace
