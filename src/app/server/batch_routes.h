// /v1/batches, and the thread that runs the stored ones.
#pragma once

#include "app/server/batch_run.h"

namespace millrace {

class BatchRoutes {
 public:
  static constexpr std::string_view kPath = "/v1/batches";

  explicit BatchRoutes(const Serving& serving);
  ~BatchRoutes();

  void serve(HttpExchange& exchange);

 private:
  struct Running;

  void create(HttpExchange& exchange);
  void copy_lines(const StoredItem& file, const std::string& batch_id) const;
  Object described(const StoredItem& item);

  bool step();
  void take_up(const StoredItem& item);
  // Returns whether it goes on.
  bool follow(Running& running, size_t places);
  void finish(const std::string& id, const char* status) const;

  const Serving& serving_;
  std::list<Running> running_;
  std::atomic<bool> may_have_news_ = true;
  std::atomic<bool> is_stopping_ = false;
  Stopwatch since_look_;
  std::mutex mutex_;
  std::map<std::string, double> seconds_left_;
  WorkThread thread_;
};

}  // namespace millrace
