#pragma once

#include <condition_variable>
#include <mutex>

#include "app/server/job.h"
#include "app/server/metrics.h"
#include "engine/scheduler.h"

namespace millrace {

struct QueueLimits {
  size_t queued_requests = 64;
  std::optional<size_t> max_tokens;
  std::optional<size_t> thinking_budget_tokens;
  std::optional<size_t> draft_width;
};

HttpError prompt_too_long(std::string_view cause);

// Hands requests from the connections' threads to the engine's scheduler, and keeps the server's metrics of them.
class RequestQueue {
 public:
  // `status` is told of each layer of a slow pass, and gets an empty line at its end.
  RequestQueue(Engine& engine, const Tokenizer& tokenizer, const QueueLimits& limits, RequestMemory& memory,
               Metrics& metrics, Notice log, Notice status);

  // From any thread. Throws an HttpError for a prompt that cannot fit, or if the queue or the memory is full.
  std::shared_ptr<Job> submit(ApiRequest api_request);

  // On the engine's thread. Once `stop` is requested it ends its pass, saves every sequence and fails every job.
  // It keeps a result of `mark_work` for as long as it is busy.
  void run(const Cancellation& stop, const std::function<std::shared_ptr<void>()>& mark_work);

 private:
  class ChoiceReply;

  // Returns whether there were any.
  bool schedule_submitted(bool waits);
  void after_layer(size_t prompt_rows, size_t layers_done, double seconds);
  void after_pass(const PhaseStats& stats);
  void publish_counts();
  void save_usage_when_idle();
  void fail_unanswered();

  Engine& engine_;
  const Tokenizer& tokenizer_;
  QueueLimits limits_;
  RequestMemory& memory_;
  Metrics& metrics_;
  Notice log_;
  Notice status_;

  std::mutex mutex_;
  std::condition_variable submitted_changed_;
  std::vector<std::shared_ptr<Job>> submitted_;
  std::vector<std::weak_ptr<Job>> unanswered_;
  bool is_closed_ = false;

  double pass_seconds_ = 0;
  bool has_unsaved_usage_ = false;
  double saved_usage_seconds_ = now_seconds();
  Scheduler scheduler_;
};

}  // namespace millrace
