#pragma once

#include <condition_variable>
#include <mutex>

#include "app/apis/job.h"
#include "app/server/engine_slot.h"
#include "engine/scheduler.h"
#include "engine/time_left.h"

namespace millrace {

struct QueueLimits {
  size_t queued_requests = 64;
  std::optional<size_t> max_tokens;
  std::optional<size_t> thinking_budget_tokens;
  std::optional<size_t> draft_width;
  double unattended_seconds = 3600;
  // With this, a drive's fault holds all work and fails none. Only a client that has no token yet is told of it, after
  // so long.
  std::optional<double> hold_seconds;
  double unload_seconds = 0;  // Of idleness, after which the engine is closed. 0 is never.
};

HttpError prompt_too_long(std::string_view cause);

// Hands requests from the connections' threads to the engine's scheduler, and keeps the server's metrics of them.
class RequestQueue {
 public:
  // `status` is told of each layer of a slow pass, and gets an empty line at its end.
  RequestQueue(EngineSlot& slot, std::shared_ptr<GrammarLibrary> grammars, const QueueLimits& limits, WorkStore& store,
               RequestMemory& memory, Metrics& metrics, Notice log, Notice status);

  // All but run() may be called from any thread.

  // Throws an HttpError for a prompt that cannot fit, or if the memory is full.
  std::shared_ptr<Job> prepare(ApiRequest api_request);
  // The record of an undelivered reply to the same request, or a new one.
  std::shared_ptr<ReplyRecord> record_for(const Job& job);
  // The same for stored work, which is known by its id.
  std::shared_ptr<ReplyRecord> record_for(const Job& job, std::string_view work_id);
  // The job has all that is recorded when this returns. Throws an HttpError if the queue is full.
  void submit(const std::shared_ptr<Job>& job, std::shared_ptr<ReplyRecord> record, Keeping keeping = {});
  // While this lives, the jobs of batches wait to reach the scheduler together.
  using Pause = std::shared_ptr<void>;
  Pause pause_admissions();
  // Its client has gone before the answer was delivered.
  void leave(Job& job);
  // For a client that waits, now and then. `held` is how long a fault has kept it waiting.
  void limit_hold(Job& job, Stopwatch& held) const;

  // Whether the server is stopping.
  bool is_closed() const { return is_closed_; }
  // How many replies can run at once.
  size_t places() const { return slot_.capacity()->plan.sequences(); }
  size_t places_for_batches() const { return slot_.capacity()->batch_sequences; }
  // The longest prompt that the memory holds.
  size_t context_tokens() const;

  // On the engine's thread. Once `stop` is requested it ends its pass, saves every sequence and fails every job.
  // It keeps a result of `mark_work` for as long as it is busy.
  void run(const Cancellation& stop, const std::function<std::shared_ptr<void>()>& mark_work);

 private:
  class ChoiceReply;

  void enlist(const std::shared_ptr<Job>& job);
  size_t count_jobs_of_clients(Urgency urgency);
  void start_scheduler();
  bool wait_for_engine();
  void hold_all(const ReadError& error);
  void unload_when_idle();
  // Returns whether there were any.
  bool schedule_submitted(bool waits);
  bool is_batch_resting() const;
  bool step();
  void after_layer(const PassProgress& progress);
  void after_pass(const PhaseStats& stats);
  void publish_counts();
  void save_usage_when_idle();
  void fail_unanswered();

  EngineSlot& slot_;
  std::shared_ptr<GrammarLibrary> grammars_;
  const Tokenizer& tokenizer_ = grammars_->tokenizer();
  QueueLimits limits_;
  WorkStore& store_;
  RequestMemory& memory_;
  Metrics& metrics_;
  Notice log_;
  Notice status_;

  std::mutex mutex_;
  std::condition_variable submitted_changed_;
  std::vector<std::shared_ptr<Reply>> submitted_;
  size_t pauses_ = 0;
  std::vector<std::weak_ptr<Job>> unanswered_;
  std::atomic<bool> is_closed_ = false;

  double batch_pass_seconds_ = 0;  // Of the last one.
  double batch_rests_until_seconds_ = 0;
  double pass_seconds_ = 0;
  TimeLeft time_left_;
  bool has_unsaved_usage_ = false;
  double saved_usage_seconds_ = now_seconds();
  Stopwatch idle_time_;
  std::optional<Scheduler> scheduler_;  // While there is an engine.
};

}  // namespace millrace
