#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "app/server/ask.h"
#include "app/server/http_server.h"

namespace millrace {

// An ApiRequest under way. The engine's thread posts what comes of it, and never waits for the client's thread to take
// that.
class Job {
 public:
  struct Update {
    std::vector<Delta> deltas;
    std::optional<PromptProgress> progress;
    std::optional<HttpError> failure;
    bool is_over = false;
  };

  // Throws an HttpError if `memory` cannot hold what is known to come. `running_positions` are the most that its
  // choices have in the engine at once.
  Job(ApiRequest api_request, RequestMemory& memory, size_t running_positions);

  const ApiRequest& api_request() const { return request_; }

  // Pays for a token of a reply until it is sent. If that fails, the reply should end with this token.
  bool pay_for_token(size_t text_bytes);
  void post(Delta delta);
  void post(const PromptProgress& progress);
  void finish(size_t index, Choice choice);
  void fail(const HttpError& error);
  // Whether it has failed, or its client has gone.
  bool is_dropped() const { return is_dropped_; }
  // For the engine's thread alone.
  void mark_begun() { has_begun_ = true; }
  bool has_begun() const { return has_begun_; }
  bool is_finished() const { return unfinished_ == 0; }

  // All that is new, waiting at most this long for text or the end.
  Update wait(double seconds);
  void abandon() { is_dropped_ = true; }
  // Once it is over without a failure.
  const std::vector<Choice>& choices() const { return choices_; }
  Usage usage() const;

 private:
  RequestMemory::Lease memory_;
  const ApiRequest request_;
  bool has_begun_ = false;
  std::atomic<bool> is_dropped_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Update update_;
  std::vector<Choice> choices_;
  std::atomic<size_t> unfinished_;
};

}  // namespace millrace
