#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace millrace {

// An http or https URL, split by the parser that will fetch it. A signed one is a secret: messages name only `server`.
struct Url {
  std::string text;
  std::string server;  // "host", or "host:port" where the URL gives a port.
  std::string origin;  // "scheme://host:port", in lower case.
  std::string path;
  std::string query;
  bool secure = false;

  // Null if it is malformed, has another scheme, or holds a user name or a password.
  static std::optional<Url> parse(const std::string& text);
  // Where a Location header leads from here. An absolute one is kept byte for byte.
  std::optional<Url> follow(const std::string& location) const;
};

// Escapes all but unreserved characters and those in `kept`.
std::string percent_encode(std::string_view text, std::string_view kept = "");

// The number that follows the first `key`, such as "&Expires=".
std::optional<uint64_t> number_after(std::string_view text, std::string_view key);

}  // namespace millrace
