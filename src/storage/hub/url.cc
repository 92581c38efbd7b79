#include "storage/hub/url.h"

#include <curl/curl.h>
#include <fmt/format.h>

#include <memory>

#include "base/units.h"

namespace millrace {
namespace {

using Parser = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;

// Null if `text` is malformed.
Parser parser_of(const std::string& text) {
  Parser parser(curl_url(), &curl_url_cleanup);
  if (!parser) throw std::bad_alloc();
  if (curl_url_set(parser.get(), CURLUPART_URL, text.c_str(), CURLU_PATH_AS_IS) != CURLUE_OK) parser.reset();
  return parser;
}

std::string part_of(const Parser& parser, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  if (curl_url_get(parser.get(), part, &text, flags) != CURLUE_OK) return "";
  const std::unique_ptr<char, decltype(&curl_free)> owner(text, &curl_free);
  return text;
}

}  // namespace

std::optional<Url> Url::parse(const std::string& text) {
  const Parser parser = parser_of(text);
  if (!parser) return std::nullopt;
  const std::string scheme = lower_case(part_of(parser, CURLUPART_SCHEME));
  if (scheme != "http" && scheme != "https") return std::nullopt;
  if (!part_of(parser, CURLUPART_USER).empty() || !part_of(parser, CURLUPART_PASSWORD).empty()) return std::nullopt;
  const std::string host = lower_case(part_of(parser, CURLUPART_HOST));
  const std::string port = part_of(parser, CURLUPART_PORT);
  return Url{.text = text,
             .server = port.empty() ? host : host + ":" + port,
             .origin = fmt::format("{}://{}:{}", scheme, host, part_of(parser, CURLUPART_PORT, CURLU_DEFAULT_PORT)),
             .path = part_of(parser, CURLUPART_PATH),
             .query = part_of(parser, CURLUPART_QUERY),
             .secure = scheme == "https"};
}

std::optional<Url> Url::follow(const std::string& location) const {
  if (location.empty()) return std::nullopt;
  const size_t delimiter = location.find_first_of(":/?#");
  if (delimiter != std::string::npos && location[delimiter] == ':') return parse(location);
  if (location.starts_with("//")) return parse((secure ? "https:" : "http:") + location);
  if (location.starts_with('/')) return parse((secure ? "https://" : "http://") + server + location);
  const Parser parser = parser_of(text);
  if (!parser || curl_url_set(parser.get(), CURLUPART_URL, location.c_str(), 0) != CURLUE_OK) return std::nullopt;
  return parse(part_of(parser, CURLUPART_URL));
}

std::string percent_encode(std::string_view text, std::string_view kept) {
  constexpr std::string_view kUnreserved = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~";
  std::string encoded;
  for (const char character : text) {
    if (kUnreserved.find(character) != std::string_view::npos || kept.find(character) != std::string_view::npos) {
      encoded += character;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(character));
    }
  }
  return encoded;
}

std::optional<uint64_t> number_after(std::string_view text, std::string_view key) {
  const size_t start = text.find(key);
  if (start == std::string_view::npos) return std::nullopt;
  text.remove_prefix(start + key.size());
  return parse_whole(text.substr(0, text.find_first_not_of("0123456789")));
}

}  // namespace millrace
