#include "storage/hub/names.h"

#include <openssl/evp.h>
#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "base/file.h"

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

namespace {

using Context = std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)>;

Context make_context() {
  Context context(EVP_MD_CTX_new(), &EVP_MD_CTX_free);
  if (!context) throw std::bad_alloc();
  return context;
}

void check(int result) {
  if (result != 1)
    fail("OpenSSL cannot compute a file's digest; check that its configuration allows SHA-256 and SHA-1");
}

}  // namespace

struct Digester::State {
  std::string expected;
  Context context = make_context();
};

Digester::Digester(const RemoteFile& file) : state_(std::make_unique<State>(State{file.digest})) {
  const bool is_blob = is_git_id(file.digest);
  if (!is_blob && !is_sha256(file.digest)) {
    fail("the digest {} of {} is neither a SHA-256 nor a git blob id; list the repository again", quote(file.digest),
         quote(file.path));
  }
  check(EVP_DigestInit_ex(state_->context.get(), is_blob ? EVP_sha1() : EVP_sha256(), nullptr));
  if (is_blob) update(bytes_of(fmt::format("blob {}", file.size_bytes) + '\0'));
}

Digester::Digester(Digester&&) noexcept = default;
Digester& Digester::operator=(Digester&&) noexcept = default;
Digester::~Digester() = default;

void Digester::update(std::span<const std::byte> bytes) {
  check(EVP_DigestUpdate(state_->context.get(), bytes.data(), bytes.size()));
}

bool Digester::matches() {
  const Context copy = make_context();
  check(EVP_MD_CTX_copy_ex(copy.get(), state_->context.get()));
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned digest_bytes = 0;
  check(EVP_DigestFinal_ex(copy.get(), digest.data(), &digest_bytes));
  std::string digits;
  for (const unsigned char byte : std::span(digest).first(digest_bytes)) digits += fmt::format("{:02x}", byte);
  return digits == state_->expected;
}

}  // namespace millrace
