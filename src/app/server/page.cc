#include "app/server/page.h"

#include <md4c-html.h>
#include <openssl/sha.h>

#include <array>

#include "app/apis/request_reader.h"

#include "base/base64.h"

namespace millrace {
namespace {

// The build makes this string from the files in page/.
constexpr std::string_view kWebPage =
#include "page.inc"
    ;

constexpr uint64_t kMaxMarkdownBytes = 512 * kKiB;
constexpr uint64_t kMaxHtmlBytes = 4 * kMiB;
// Every row of a table gets all its columns, so a short text could make a huge one.
constexpr size_t kMaxTableColumns = 64;

// As a Content-Security-Policy names the page's one element of this kind.
std::string hash_of_element(std::string_view tag) {
  const size_t start = kWebPage.find(fmt::format("<{}>", tag)) + tag.size() + 2;
  const std::string_view text = kWebPage.substr(start, kWebPage.find(fmt::format("</{}>", tag), start) - start);
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(text.data()), text.size(), digest.data());
  return fmt::format("'sha256-{}'", to_base64({reinterpret_cast<const char*>(digest.data()), digest.size()}));
}

bool may_have_tables(std::string_view text) {
  size_t bars = 0;
  for (const char character : text) {
    bars = character == '\n' ? 0 : bars + (character == '|' ? 1 : 0);
    if (bars > kMaxTableColumns) return false;
  }
  return true;
}

std::string html_of(std::string_view markdown) {
  std::string html;
  const auto append = [](const MD_CHAR* piece, MD_SIZE size, void* target) {
    auto& text = *static_cast<std::string*>(target);
    if (text.size() <= kMaxHtmlBytes) text.append(piece, size);
  };
  const unsigned flags = MD_FLAG_NOHTML | MD_FLAG_STRIKETHROUGH | MD_FLAG_PERMISSIVEURLAUTOLINKS |
                         (may_have_tables(markdown) ? MD_FLAG_TABLES : 0);
  if (markdown.size() > kMaxMarkdownBytes ||
      md_html(markdown.data(), static_cast<MD_SIZE>(markdown.size()), append, &html, flags, 0) != 0 ||
      html.size() > kMaxHtmlBytes)
    throw HttpError(413, "the text is too long to format; show it as it is");
  return html;
}

}  // namespace

void send_page(HttpExchange& exchange) {
  static const std::string policy = fmt::format(
      "default-src 'none'; script-src {}; style-src {}; connect-src 'self'; img-src data:; base-uri 'none'; "
      "form-action 'none'; frame-ancestors 'none'",
      hash_of_element("script"), hash_of_element("style"));
  exchange.add_header("Content-Security-Policy", policy);
  exchange.add_header("Referrer-Policy", "no-referrer");
  exchange.respond(200, "text/html; charset=utf-8", kWebPage);
}

void serve_markdown(HttpExchange& exchange, RequestMemory& memory) {
  RequestMemory::Lease lease(memory, RequestMemory::Use::kRequest);
  std::string answer;
  read_request(exchange, {}, lease, [&](const Field& body) {
    answer = fmt::format(R"({{"html":"{}"}})", escape_json(html_of(body["text"].required().text())));
  });
  lease.hold(2 * answer.size());
  exchange.respond(200, kJsonType, answer);
}

}  // namespace millrace
