#include "app/server/request_queue.h"

#include <algorithm>

#include "app/server/reply_writer.h"
#include "engine/text/thinking_budget.h"

namespace millrace {
namespace {

constexpr size_t kMostPromptRows = 8192;
constexpr size_t kMostPromptRowsBesideDecoding = 2048;
constexpr double kQuietPassSeconds = 0.5;
constexpr double kUsageIntervalSeconds = 60;
constexpr auto kIdleWait = std::chrono::milliseconds(100);

HttpError shutting_down() { return {503, "the server is shutting down; send the request again once it is back"}; }

}  // namespace

// Clients know these words, and shorten their history when they see them.
HttpError prompt_too_long(std::string_view cause) {
  return {400, fmt::format("prompt is too long: {}", cause), "context_length_exceeded"};
}

class RequestQueue::ChoiceReply final : public Reply {
 public:
  ChoiceReply(RequestQueue& queue, std::shared_ptr<Job> job, size_t choice)
      : queue_(queue), job_(std::move(job)), choice_(choice) {}

  std::shared_ptr<const GenerationRequest> request() override {
    const ApiRequest& api_request = job_->api_request();
    constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();
    GenerationRequest request{.prompt = api_request.prompt_of(choice_).ids,
                              .max_new_tokens = std::min(api_request.max_tokens.value_or(kNoLimit),
                                                         queue_.limits_.max_tokens.value_or(kNoLimit)),
                              .sampling = api_request.sampling,
                              .stop_tokens = stop_tokens_of(queue_.tokenizer_, api_request.is_chat),
                              .logits_for_prompt = api_request.scores_prompt,
                              .is_raw_text = !api_request.is_chat,
                              .draft_width = queue_.limits_.draft_width,
                              .adjustments = api_request.adjustments,
                              .prefix_marks = api_request.prompt_of(choice_).marks,
                              .keeping = {api_request.may_be_stored}};
    request.sampling.seed += choice_ % api_request.choices_per_prompt;
    const size_t budget_tokens = std::min(api_request.thinking_budget_tokens.value_or(kNoLimit),
                                          queue_.limits_.thinking_budget_tokens.value_or(kNoLimit));
    if (api_request.thinks && budget_tokens != kNoLimit)
      request.forced_token = ThinkingBudget(queue_.tokenizer_, budget_tokens);
    return std::make_shared<GenerationRequest>(std::move(request));
  }

  GenerationObserver& observer() override {
    writer_ = std::make_unique<ReplyWriter>(*job_, choice_, queue_.tokenizer_, queue_.engine_.config().layers());
    return *writer_;
  }

  bool is_cancelled() const override { return job_->is_dropped(); }

  void on_start(size_t prompt_tokens, size_t reused_tokens) override {
    job_->mark_begun();
    queue_.metrics_.update([&](Metrics::Figures& figures) {
      figures.prompt_tokens += prompt_tokens;
      figures.cached_tokens += reused_tokens;
    });
    queue_.publish_counts();
  }

  void on_tokens_delivered(size_t count) override {
    queue_.metrics_.update([&](Metrics::Figures& figures) { figures.generated_tokens += count; });
  }

  void on_failure(const ReplyFailure& failure) override {
    job_->fail({failure.cause == ReplyFailure::Cause::kOutgrewMemory ? 503 : 500, failure.message});
  }

  void on_end(Generation generation) override {
    const auto& [reused_tokens, prefill, decode] = generation.stats;
    queue_.log_(fmt::format("prompt of {} tokens ({} reused) in {}; {} tokens in {}{}",
                            job_->api_request().prompt_of(choice_).ids.size(), reused_tokens,
                            format_duration(prefill.seconds), generation.ids.size(), format_duration(decode.seconds),
                            job_->is_dropped() ? "; not finished" : ""));
    if (!job_->is_dropped()) job_->finish(choice_, writer_->finish(generation));
  }

 private:
  RequestQueue& queue_;
  std::shared_ptr<Job> job_;
  size_t choice_;
  std::unique_ptr<ReplyWriter> writer_;
};

RequestQueue::RequestQueue(Engine& engine, const Tokenizer& tokenizer, const QueueLimits& limits, RequestMemory& memory,
                           Metrics& metrics, Notice log, Notice status)
    : engine_(engine),
      tokenizer_(tokenizer),
      limits_(limits),
      memory_(memory),
      metrics_(metrics),
      log_(std::move(log)),
      status_(std::move(status)),
      scheduler_(engine,
                 {kMostPromptRows, kMostPromptRowsBesideDecoding, std::bind_front(&RequestQueue::after_layer, this),
                  std::bind_front(&RequestQueue::after_pass, this), log_}) {}

std::shared_ptr<Job> RequestQueue::submit(ApiRequest api_request) {
  size_t longest = 0;
  for (const ChatPrompt& prompt : api_request.prompts) {
    try {
      check_tokens(engine_.config(), {}, prompt.ids.size());
      engine_.rows_per_pass(prompt.ids.size());
    } catch (const Error& error) {
      throw prompt_too_long(error.what());
    }
    check_prompt(engine_.config(), prompt.ids);
    longest = std::max(longest, prompt.ids.size());
  }
  const size_t running_positions =
      std::min(longest * std::min(api_request.choices(), engine_.sequences()), engine_.plan().most_positions());
  auto submitted = std::make_shared<Job>(std::move(api_request), memory_, running_positions);
  const std::lock_guard lock(mutex_);
  if (is_closed_) throw shutting_down();
  std::erase_if(unanswered_, [](const std::weak_ptr<Job>& known) {
    const std::shared_ptr<Job> job = known.lock();
    return !job || job->is_dropped() || job->is_finished();
  });
  if (unanswered_.size() >= engine_.sequences() + limits_.queued_requests)
    throw HttpError(429, "the queue is full; try again later, or raise --queue", "rate_limit_exceeded");
  unanswered_.push_back(submitted_.emplace_back(std::move(submitted)));
  metrics_.update([](Metrics::Figures& figures) { ++figures.waiting; });
  submitted_changed_.notify_one();
  return submitted_.back();
}

void RequestQueue::run(const Cancellation& stop, const std::function<std::shared_ptr<void>()>& mark_work) {
  try {
    std::shared_ptr<void> work;
    for (bool is_busy = false; !stop.requested();) {
      if (!is_busy) work.reset();
      if (schedule_submitted(!is_busy) && !work) work = mark_work();
      is_busy = scheduler_.step();
      publish_counts();
      save_usage_when_idle();
    }
  } catch (...) {
    fail_unanswered();
    engine_.save_usage();
    throw;
  }
  fail_unanswered();
  scheduler_.end_all();
  engine_.save_usage();
}

bool RequestQueue::schedule_submitted(bool waits) {
  std::unique_lock lock(mutex_);
  if (waits && submitted_.empty()) submitted_changed_.wait_for(lock, kIdleWait);
  for (const std::shared_ptr<Job>& job : submitted_) {
    for (size_t choice = 0; choice < job->api_request().choices(); ++choice)
      scheduler_.submit(std::make_shared<ChoiceReply>(*this, job, choice));
  }
  return !std::exchange(submitted_, {}).empty();
}

void RequestQueue::after_layer(size_t prompt_rows, size_t layers_done, double seconds) {
  const ReadCounters reads = engine_.read_counters();
  metrics_.update([&](Metrics::Figures& figures) {
    figures.reads = reads;
    figures.pass_seconds = std::max(figures.pass_seconds, pass_seconds_ + seconds);
  });
  const size_t layers = engine_.config().layers();
  if (layers_done == layers) return status_("");
  if (seconds < kQuietPassSeconds) return;
  const std::string work = prompt_rows > 0 ? fmt::format("a pass of {} prompt tokens", prompt_rows) : "the next token";
  status_(fmt::format("{}: layer {} of {}, {} left", work, layers_done, layers,
                      format_duration(seconds * ratio(layers - layers_done, layers_done))));
}

void RequestQueue::after_pass(const PhaseStats& stats) {
  has_unsaved_usage_ = true;
  const ReadCounters reads = engine_.read_counters();
  metrics_.update([&](Metrics::Figures& figures) {
    ++figures.passes;
    figures.rows += stats.rows;
    figures.drafted += stats.drafted;
    figures.accepted += stats.accepted;
    figures.reads = reads;
    pass_seconds_ = figures.pass_seconds = std::max(figures.pass_seconds, pass_seconds_ + stats.seconds);
  });
}

void RequestQueue::publish_counts() {
  const auto has_not_begun = [](const std::weak_ptr<Job>& known) {
    const std::shared_ptr<Job> job = known.lock();
    return job && !job->has_begun() && !job->is_dropped();
  };
  const std::lock_guard lock(mutex_);
  metrics_.update([&](Metrics::Figures& figures) {
    figures.running = scheduler_.running_count();
    figures.waiting = std::ranges::count_if(unanswered_, has_not_begun);
  });
}

void RequestQueue::save_usage_when_idle() {
  if (!has_unsaved_usage_ || scheduler_.running_count() > 0 ||
      now_seconds() - saved_usage_seconds_ < kUsageIntervalSeconds)
    return;
  engine_.save_usage();
  has_unsaved_usage_ = false;
  saved_usage_seconds_ = now_seconds();
}

void RequestQueue::fail_unanswered() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  submitted_.clear();
  for (const std::weak_ptr<Job>& known : unanswered_) {
    if (const std::shared_ptr<Job> job = known.lock(); job && !job->is_finished()) job->fail(shutting_down());
  }
}

}  // namespace millrace
