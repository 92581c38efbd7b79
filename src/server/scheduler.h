#pragma once

#include <list>

#include "engine/continuation.h"
#include "server/job.h"
#include "server/metrics.h"

namespace millrace {

struct SchedulerLimits {
  size_t queued_requests = 64;
  std::optional<size_t> max_tokens;
  std::optional<size_t> draft_width;
};

HttpError prompt_too_long(std::string_view cause);

// Continuous batching: every running sequence has a row in each pass, and new prompts join between passes.
class Scheduler {
 public:
  // `status` is told of each layer of a slow pass, and gets an empty line at its end.
  Scheduler(Engine& engine, const Tokenizer& tokenizer, const SchedulerLimits& limits, RequestMemory& memory,
            Metrics& metrics, Notice log, Notice status);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // From any thread. Throws an HttpError for a prompt that cannot fit, or if the queue or the memory is full.
  std::shared_ptr<Job> submit(Ask ask);

  // On the engine's thread. Once `stop` is requested it ends its pass, saves every sequence and fails every job.
  // It keeps a result of `mark_work` for as long as it is busy.
  void run(const Cancellation& stop, const std::function<std::shared_ptr<void>()>& mark_work);

 private:
  struct Waiting {
    std::shared_ptr<Job> job;
    size_t next_choice = 0;
  };
  struct Running;

  bool step();
  void take_submitted(bool waits);
  void admit();
  bool must_wait(const ChatPrompt& prompt) const;
  void start(const std::shared_ptr<Job>& job, size_t choice);
  size_t positions() const;
  size_t rows_that_fit();
  std::vector<Running*> choose_turns(size_t most_rows);
  void pass(const std::vector<Running*>& members);
  void show_progress(size_t prompt_rows, size_t layers_done, double seconds) const;
  // Runs a step for one sequence. If it throws, only that sequence's request fails.
  void guard(Running& running, const std::function<void()>& step);
  void deliver(Running& running);
  void retire();
  void publish();
  void shut_down();

  Engine& engine_;
  const Tokenizer& tokenizer_;
  SchedulerLimits limits_;
  RequestMemory& memory_;
  Metrics& metrics_;
  Notice log_;
  Notice status_;
  std::vector<TokenId> stop_tokens_;

  std::mutex mutex_;
  std::condition_variable submitted_changed_;
  std::vector<std::shared_ptr<Job>> submitted_;
  std::vector<std::weak_ptr<Job>> unanswered_;
  bool is_closed_ = false;

  std::list<Waiting> waiting_;
  std::list<Running> running_;
  double owed_seconds_ = 0;  // To those that decode, for passes that prompts have slowed.
  double pass_seconds_ = 0;
  bool has_unsaved_usage_ = false;
  double saved_usage_seconds_ = now_seconds();
};

}  // namespace millrace
