#include "storage/hub/names.h"

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace millrace {
namespace {

constexpr size_t kMaxPathBytes = 1024;
// File systems allow 255, and a download adds a suffix.
constexpr size_t kMaxPathPartBytes = 224;
constexpr size_t kMaxNamePartBytes = 96;
constexpr size_t kMaxRevisionBytes = 200;

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::vector<std::string_view> parts_of(std::string_view path) {
  std::vector<std::string_view> parts;
  for (size_t slash = path.find('/'); slash != std::string_view::npos; slash = path.find('/')) {
    parts.push_back(path.substr(0, slash));
    path.remove_prefix(slash + 1);
  }
  parts.push_back(path);
  return parts;
}

// Terminals also obey U+0080 to U+009F.
bool has_control_character(std::string_view text) {
  unsigned char previous = 0;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte < 0x20 || byte == 0x7f || (previous == 0xc2 && byte < 0xa0)) return true;
    previous = byte;
  }
  return false;
}

bool is_name_part(std::string_view part) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
  return !part.empty() && part.size() <= kMaxNamePartBytes && part.front() != '.' && part.front() != '-' &&
         part.find_first_not_of(kAllowed) == std::string_view::npos;
}

}  // namespace

bool is_git_id(std::string_view text) { return is_hex(text, 40); }
bool is_sha256(std::string_view text) { return is_hex(text, 64); }

bool is_safe_path(std::string_view path) {
  if (path.size() > kMaxPathBytes || has_control_character(path) || path.find('\\') != std::string_view::npos) {
    return false;
  }
  return std::ranges::all_of(parts_of(path), [](std::string_view part) {
    return !part.empty() && part != "." && part != ".." && part.size() <= kMaxPathPartBytes;
  });
}

std::string quote_remote(std::string_view text) {
  std::string ascii;
  for (const char character : quote(text)) {
    const auto byte = static_cast<unsigned char>(character);
    ascii += byte < 0x80 ? std::string(1, character) : fmt::format("\\x{:02x}", byte);
  }
  return ascii;
}

void check_repository_name(std::string_view name) {
  const std::vector<std::string_view> parts = parts_of(name);
  if (parts.size() > 2 || !std::ranges::all_of(parts, is_name_part)) {
    fail("{} is not a repository's name; give it as owner/name, such as moonshotai/Kimi-K3", quote(name));
  }
}

void check_revision(std::string_view revision) {
  if (revision.size() > kMaxRevisionBytes || !is_safe_path(revision) || revision.find(' ') != std::string_view::npos) {
    fail("{} is not a revision; give a branch, a tag or a commit id", quote(revision));
  }
}

}  // namespace millrace
