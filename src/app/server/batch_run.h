// Keeps the engine full with a batch's requests, and hands over their results. For one thread.
#pragma once

#include <deque>
#include <list>

#include "app/server/batch_survey.h"

namespace millrace {

class BatchRun {
 public:
  struct Settings {
    // The id of a request's result. Its reply is recorded under it, so it must be the same after a restart.
    std::function<std::string(const BatchRequest& request)> id_of;
    // One line of JSON, with its line break. Once this returns, the reply's record is erased.
    std::function<void(const BatchRequest& request, const std::string& result, bool has_failed)> on_result;
    // For a request whose pass fails. The batch rests longer and longer between them, so an outage fails few requests.
    size_t attempts = 1;
  };

  // The records and the saved prefixes belong to the stored item `owner`.
  BatchRun(const Serving& serving, std::string owner, BatchLines lines, std::deque<BatchRequest> requests,
           Settings settings);
  BatchRun(const BatchRun&) = delete;
  BatchRun& operator=(const BatchRun&) = delete;
  // What is under way pauses.
  ~BatchRun();

  // Hands over the results that are ready, and submits requests until `places` are under way.
  void step(size_t places);
  size_t under_way() const { return running_.size(); }
  bool is_done() const { return running_.empty() && waiting_.empty(); }

  // By the pace so far, and by the replies that have ended or else their limits. Nothing while either is unknown.
  std::optional<double> seconds_left() const;
  double tokens_per_second() const;

 private:
  struct Running;

  void start_next();
  // Returns whether it has left.
  bool collect(Running& running);
  void report(const BatchRequest& request, int status, const std::string& body, const Object& error) const;
  void report_failure(const BatchRequest& request, const HttpError& error) const;

  const Serving& serving_;
  std::string owner_;
  BatchLines lines_;
  Settings settings_;
  std::deque<BatchRequest> waiting_;
  std::list<Running> running_;
  size_t most_places_ = std::numeric_limits<size_t>::max();  // Lowered when the replies outgrow their memory.

  double rest_seconds_ = 0;  // After the last failure, unless a request has ended since.
  double rests_until_seconds_ = 0;

  std::optional<Stopwatch> time_;  // Since the first request was submitted.
  size_t ended_requests_ = 0;
  size_t ended_tokens_ = 0;
  size_t new_tokens_ = 0;  // Computed by this run, in the replies that have left.
};

}  // namespace millrace
