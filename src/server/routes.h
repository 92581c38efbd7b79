#pragma once

#include "server/access.h"
#include "server/protocol.h"
#include "server/scheduler.h"

namespace millrace {

// Answers each path. Connections' threads share it.
class Routes {
 public:
  Routes(ServedModel model, size_t max_positions, AccessRules access, double keep_alive_seconds, Scheduler& scheduler,
         Metrics& metrics)
      : model_(std::move(model)),
        max_positions_(max_positions),
        access_(std::move(access)),
        keep_alive_seconds_(keep_alive_seconds),
        scheduler_(scheduler),
        metrics_(metrics) {}

  void serve(HttpExchange& exchange);
  // In the shape of the API that the path belongs to.
  void refuse(HttpExchange& exchange, const HttpError& error);

 private:
  // Returns the status, for the metrics.
  int route(HttpExchange& exchange);
  void describe_models(HttpExchange& exchange) const;
  int generate(HttpExchange& exchange, Protocol& protocol);
  int stream(HttpExchange& exchange, Protocol& protocol, Job& job) const;
  void count(const HttpExchange& exchange, int status);

  ServedModel model_;
  size_t max_positions_;
  AccessRules access_;
  double keep_alive_seconds_;
  Scheduler& scheduler_;
  Metrics& metrics_;
  int64_t started_ = unix_seconds();
};

}  // namespace millrace
