#include "app/server/access.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>

#include "base/parsing.h"

namespace millrace {
namespace {

bool is_listed(const std::vector<std::string>& list, const std::string& name) {
  return std::any_of(list.begin(), list.end(),
                     [&](const std::string& item) { return item == "*" || lower_case(item) == name; });
}

std::string without_port(const std::string& host) {
  const size_t colon = host.rfind(':');
  return colon == std::string::npos || host.ends_with(']') ? host : host.substr(0, colon);
}

// No name server stands between a page and one of these.
bool is_fixed_name(const std::string& name) {
  in6_addr address{};
  if (name.starts_with('[') && name.ends_with(']'))
    return ::inet_pton(AF_INET6, name.substr(1, name.size() - 2).c_str(), &address) == 1;
  return name == "localhost" || ::inet_pton(AF_INET, name.c_str(), &address) == 1;
}

// Its time says nothing of where they differ.
bool is_same_secret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t index = 0; index < given.size(); ++index)
    difference |= static_cast<unsigned char>(given[index] ^ secret[index % secret.size()]);
  return difference == 0;
}

}  // namespace

void AccessRules::check_caller(HttpExchange& exchange) const {
  const std::string host = lower_case(exchange.header("Host").value_or("localhost"));
  if (const std::string name = without_port(host); !is_fixed_name(name) && !is_listed(hosts, name))
    throw HttpError(403, fmt::format("this server does not go by the name {}; add it with --allow-host", quote(name)));

  const std::optional<std::string_view> given = exchange.header("Origin");
  const std::string origin = lower_case(given.value_or(""));
  if (!given || origin == "http://" + host || origin == "https://" + host) return;
  if (!is_listed(origins, origin))
    throw HttpError(403,
                    fmt::format("pages of {} may not call this server; add it with --allow-origin", quote(origin)));
  exchange.add_header("Access-Control-Allow-Origin", *given);
  exchange.add_header("Vary", "Origin");
  if (exchange.method() != "OPTIONS") return;
  exchange.add_header("Access-Control-Allow-Methods", "GET, POST");
  exchange.add_header("Access-Control-Allow-Headers", exchange.header("Access-Control-Request-Headers").value_or(""));
}

void AccessRules::check_key(const HttpExchange& exchange) const {
  if (api_key.empty() || is_same_secret(exchange.header("X-Api-Key").value_or(""), api_key)) return;
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view authorization = exchange.header("Authorization").value_or("");
  if (lower_case(authorization).starts_with(kScheme) && is_same_secret(authorization.substr(kScheme.size()), api_key))
    return;
  throw HttpError(401, "the API key is missing or wrong; send it as a bearer token or in x-api-key", "invalid_api_key");
}

}  // namespace millrace
