// /v1/responses, and the paths below it.
#pragma once

#include "app/server/background_responses.h"

namespace millrace {

class ResponseRoutes {
 public:
  static constexpr std::string_view kPath = "/v1/responses";

  explicit ResponseRoutes(const Serving& serving) : serving_(serving), background_(serving) {}

  // Returns the status.
  int serve(HttpExchange& exchange);

  // Stores a background response that is deleted with `owner`, and returns its id. Throws an Error for a bad request.
  std::string store_for(const std::string& owner, std::string_view body);
  void wake() { background_.wake(); }

 private:
  struct Request;

  template <typename Source>
  void read(Source& source, Request& request) const;
  StoredItem store_background(Request& request, const std::string& owner) const;
  int create(HttpExchange& exchange);
  void retrieve(HttpExchange& exchange, const StoredItem& item);
  void cancel(const std::string& id);
  void list_input(HttpExchange& exchange, const StoredItem& item) const;
  std::shared_ptr<Job> live_job(const std::string& id);

  const Serving& serving_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Job>> live_;  // Stored responses that have a connection of their own.
  BackgroundResponses background_;
};

}  // namespace millrace
