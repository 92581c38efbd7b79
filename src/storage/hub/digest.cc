#include "storage/hub/digest.h"

#include <openssl/evp.h>

#include <array>

#include "base/file.h"
#include "storage/hub/names.h"

namespace millrace {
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
