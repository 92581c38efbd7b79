// Responses that run without a connection, and go on after a restart.
#pragma once

#include <list>
#include <map>

#include "app/server/serving.h"

namespace millrace {

// A thread of its own turns each one's tokens into events, and stores those. Clients read them from the store.
class BackgroundResponses {
 public:
  explicit BackgroundResponses(const Serving& serving);
  ~BackgroundResponses();

  // One was stored, or cancelled.
  void wake();
  bool has_begun(const std::string& id);
  // Sends the events from that number on, until the response ends. Meanwhile it counts as awaited.
  void stream(HttpExchange& exchange, const std::string& id, int64_t first_event);

 private:
  struct Running;
  struct Sight {
    size_t readers = 0;
    bool has_begun = false;
    std::optional<PromptProgress> progress;
  };

  struct Setback {
    size_t failures = 0;
    double next_attempt_seconds = 0;
  };

  bool step();
  bool tries_again(const Running& running, const HttpError& failure);
  void take_up_stored();
  void take_up(const StoredItem& item);
  // Returns whether it goes on.
  bool follow(Running& running);
  void store_events(Running& running);
  Sight sight_of(const std::string& id);
  void change_sight(const std::string& id, const std::function<void(Sight&)>& change);

  const Serving& serving_;
  std::list<Running> running_;
  std::map<std::string, Setback> setbacks_;
  std::atomic<bool> may_have_news_ = true;
  Stopwatch since_look_;
  std::mutex mutex_;
  std::map<std::string, Sight> sights_;  // Of those that run or have readers.
  WorkThread thread_;
};

}  // namespace millrace
