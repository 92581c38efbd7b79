#pragma once

#include <string>
#include <vector>

#include "app/server/http_server.h"

namespace millrace {

// Who may call. "*" in a list allows all.
struct AccessRules {
  std::string api_key;               // Empty for none.
  std::vector<std::string> hosts;    // Names for this server, besides localhost and every numeric address.
  std::vector<std::string> origins;  // Web pages, besides the server's own.

  // Refuses a foreign page, and a foreign name that has been pointed at this machine. Adds the headers that an allowed
  // page needs.
  void check_caller(HttpExchange& exchange) const;
  void check_key(const HttpExchange& exchange) const;
};

}  // namespace millrace
