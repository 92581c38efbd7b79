#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "storage/hub/hub_client.h"
#include "storage/hub/setback.h"

namespace millrace {

// Where files' bytes are served. The Hub limits the rate of such questions, so each answer is shared by all threads
// and kept until it is about to expire. Thread-safe.
class FileLocations {
 public:
  struct Location {
    Url url;
    uint64_t generation = 0;
  };

  explicit FileLocations(HubClient& client) : client_(client) {}

  // `url` is the file's `resolve` URL. May throw a RetryableError.
  Location find(const Url& url, const std::string& subject, const Cancellation& cancellation);
  // Does nothing if another thread has renewed the location since.
  void forget(const Url& url, const Location& refused);

 private:
  struct Entry {
    Location location;
    double renew_at_seconds = 0;
    bool being_resolved = false;
    std::optional<RetryableError> retryable;  // Of the last attempt, for the threads that waited on it.
  };
  Entry resolve(const Url& url, const std::string& subject, const Cancellation& cancellation);

  HubClient& client_;
  std::mutex mutex_;
  std::condition_variable resolved_;
  std::map<std::string, Entry> entries_;
};

}  // namespace millrace
