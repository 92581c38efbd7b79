// Which handler serves each path, and who may call it.
#pragma once

#include <string>
#include <vector>

#include "app/server/batch_routes.h"
#include "app/server/response_routes.h"

namespace millrace {

// Who may call. "*" in a list allows all.
struct AccessRules {
  std::string api_key;               // Empty for none.
  std::vector<std::string> hosts;    // Names for this server, besides localhost and every numeric address.
  std::vector<std::string> origins;  // Web pages, besides the server's own.

  // Refuses a foreign page, and a foreign name that has been pointed at this machine. Adds the headers that an allowed
  // page needs.
  void check_caller(HttpExchange& exchange) const;
  bool has_key(const HttpExchange& exchange) const;
  void check_key(const HttpExchange& exchange) const;
};

// Answers each path. Connections' threads share it. Stored work goes on for as long as it lives.
class Routes {
 public:
  Routes(const Serving& serving, AccessRules access, Metrics& metrics)
      : serving_(serving), access_(std::move(access)), metrics_(metrics), responses_(serving), batches_(serving) {}

  void serve(HttpExchange& exchange);
  // In the shape of the API that the path belongs to.
  void refuse(HttpExchange& exchange, const HttpError& error);

 private:
  // These two return the status, for the metrics.
  int route(HttpExchange& exchange);
  int report_health(HttpExchange& exchange) const;
  void serve_without_generating(HttpExchange& exchange);
  ServedModel model_as_it_fits() const;
  void describe_models(HttpExchange& exchange) const;
  int generate(HttpExchange& exchange, Protocol& protocol);
  void count(const HttpExchange& exchange, int status);

  const Serving& serving_;
  AccessRules access_;
  Metrics& metrics_;
  int64_t started_ = unix_seconds();
  ResponseRoutes responses_;
  BatchRoutes batches_;
};

}  // namespace millrace
