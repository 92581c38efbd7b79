// Which handler serves each path, and who may call it.
#pragma once

#include <string>
#include <vector>

#include "app/server/http_server.h"
#include "app/server/protocol.h"
#include "app/server/request_queue.h"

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

// Answers each path. Connections' threads share it.
class Routes {
 public:
  Routes(ServedModel model, AccessRules access, double keep_alive_seconds, RequestQueue& queue, RequestMemory& memory,
         Metrics& metrics)
      : model_(std::move(model)),
        access_(std::move(access)),
        keep_alive_seconds_(keep_alive_seconds),
        queue_(queue),
        memory_(memory),
        metrics_(metrics) {}

  void serve(HttpExchange& exchange);
  // In the shape of the API that the path belongs to.
  void refuse(HttpExchange& exchange, const HttpError& error);

 private:
  using ProtocolMaker = std::unique_ptr<Protocol> (*)(const ServedModel&);

  // Returns the status, for the metrics.
  int route(HttpExchange& exchange);
  void describe_models(HttpExchange& exchange) const;
  std::shared_ptr<Job> submit(HttpExchange& exchange, Protocol& protocol, RequestMemory::Lease& memory);
  int generate(HttpExchange& exchange, ProtocolMaker make_protocol);
  int stream(HttpExchange& exchange, Protocol& protocol, Job& job) const;
  void count(const HttpExchange& exchange, int status);

  ServedModel model_;
  AccessRules access_;
  double keep_alive_seconds_;
  RequestQueue& queue_;
  RequestMemory& memory_;
  Metrics& metrics_;
  int64_t started_ = unix_seconds();
};

}  // namespace millrace
