#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace millrace {

struct ServerCall {
  std::string_view url;
  std::string_view path;
  std::string_view api_key;  // Empty for none.
  std::string json;          // With this it is a POST.
};

// One request to a Millrace server. `take_line` gets the answer as it comes, whatever its status. Ctrl-C throws
// Cancelled. It uses no proxy and follows no redirect, so the text and the key go nowhere else.
void call_server(const ServerCall& call, const std::function<void(std::string_view line)>& take_line);

}  // namespace millrace
