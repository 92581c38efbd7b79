#include "app/server/request_queue.h"

#include <algorithm>

#include "app/server/recorded_choice.h"
#include "engine/grammar/reply_guide.h"
#include "engine/text/thinking_budget.h"

namespace millrace {
namespace {

constexpr size_t kMostPromptRows = 8192;
constexpr size_t kMostPromptRowsBesideDecoding = 2048;
constexpr double kMostBatchRestSeconds = 30;
constexpr double kQuietPassSeconds = 0.5;
constexpr double kUsageIntervalSeconds = 60;
constexpr auto kIdleWait = std::chrono::milliseconds(100);

constexpr size_t kNoTokenLimit = std::numeric_limits<size_t>::max();

HttpError shutting_down() {
  return {kTryLaterStatus, "the server is shutting down; send the request again once it is back"};
}

std::optional<size_t> lesser(std::optional<size_t> left, std::optional<size_t> right) {
  return left && right ? std::min(left, right) : left ? left : right;
}

}  // namespace

// Clients know these words, and shorten their history when they see them.
HttpError prompt_too_long(std::string_view cause) {
  return {400, fmt::format("prompt is too long: {}", cause), "context_length_exceeded"};
}

class RequestQueue::ChoiceReply final : public Reply {
 public:
  ChoiceReply(RequestQueue& queue, std::shared_ptr<Job> job, size_t choice)
      : queue_(queue),
        job_(std::move(job)),
        choice_(choice),
        recorded_(*job_, choice, queue.tokenizer_, queue.slot_.capacity()->config.layers()) {
    recorded_.replay();
  }

  std::shared_ptr<const GenerationRequest> request() override {
    recorded_.replay();  // The attempt before may have been in a pass when this one came.
    const ApiRequest& api_request = job_->api_request();
    GenerationRequest request{
        .prompt = api_request.prompt_of(choice_).ids,
        .max_new_tokens = api_request.max_tokens.value_or(kNoTokenLimit),
        .sampling = api_request.sampling,
        .stop_tokens = stop_tokens_of(queue_.tokenizer_, api_request.is_chat),
        .logits_for_prompt = api_request.scores_prompt,
        .is_raw_text = !api_request.is_chat,
        .draft_width = queue_.limits_.draft_width,
        .adjustments = api_request.adjustments,
        .prefix_marks = api_request.prompt_of(choice_).marks,
        .keeping = job_->keeping,
        .saves_only_marks = api_request.urgency == Urgency::kBatch && api_request.choices_per_prompt == 1,
        .written = recorded_.tokens()};
    request.sampling.seed = job_->record->seed() + choice_ % api_request.choices_per_prompt;
    if (api_request.thinks && api_request.thinking_budget_tokens)
      request.forced_token = ThinkingBudget(queue_.tokenizer_, *api_request.thinking_budget_tokens);
    if (api_request.format) request.guide = std::make_shared<ReplyGuide>(api_request.format, queue_.grammars_);
    request.shape = api_request.prompt_of(choice_).shape;
    request.images = api_request.prompt_of(choice_).images;
    return std::make_shared<GenerationRequest>(std::move(request));
  }

  GenerationObserver& observer() override { return recorded_; }
  bool is_cancelled() const override { return job_->is_dropped() || recorded_.is_finished(); }
  Urgency urgency() const override { return job_->urgency(); }

  void on_start(size_t prompt_tokens, size_t reused_tokens) override {
    job_->mark_begun();
    if (!reused_tokens_) {
      reused_tokens_ = reused_tokens;
      queue_.metrics_.update([&](Metrics::Figures& figures) {
        figures.prompt_tokens += prompt_tokens;
        figures.cached_tokens += reused_tokens;
      });
    }
    queue_.publish_counts();
  }

  void on_tokens_delivered(size_t count) override {
    queue_.metrics_.update([&](Metrics::Figures& figures) { figures.generated_tokens += count; });
  }

  void on_failure(const ReplyFailure& failure) override {
    job_->fail({failure.cause == ReplyFailure::Cause::kOutgrewMemory ? kTryLaterStatus : 500, failure.message});
  }

  void on_end(Generation generation) override {
    auto& [reused_tokens, prefill, decode, missed_prefix] = generation.stats;
    reused_tokens = reused_tokens_.value_or(0);
    const bool has_ended =
        generation.finish_reason == FinishReason::kStop || generation.finish_reason == FinishReason::kLength;
    queue_.log_(fmt::format("prompt of {} tokens ({} reused) in {}; {} tokens in {}{}",
                            job_->api_request().prompt_of(choice_).ids.size(), reused_tokens,
                            format_duration(prefill.seconds), generation.ids.size(), format_duration(decode.seconds),
                            has_ended ? "" : "; not finished"));
    if (!missed_prefix.empty()) queue_.log_("a prefix was missed: " + missed_prefix);
    if (!has_ended || recorded_.is_finished()) return;
    // Work that can wait is not cut short for what others hold.
    if (recorded_.is_out_of_room() && job_->urgency() < Urgency::kAwaited &&
        job_->memory_bytes() < queue_.memory_.held_bytes() / 10 * 9)
      return job_->fail({kTryLaterStatus, "other requests take the memory that this one needs; raise --memory"});
    recorded_.finish(generation);
  }

 private:
  RequestQueue& queue_;
  std::shared_ptr<Job> job_;
  size_t choice_;
  RecordedChoice recorded_;
  std::optional<size_t> reused_tokens_;  // At its first start.
};

RequestQueue::RequestQueue(EngineSlot& slot, std::shared_ptr<GrammarLibrary> grammars, const QueueLimits& limits,
                           WorkStore& store, RequestMemory& memory, Metrics& metrics, Notice log, Notice status)
    : slot_(slot),
      grammars_(std::move(grammars)),
      limits_(limits),
      store_(store),
      memory_(memory),
      metrics_(metrics),
      log_(std::move(log)),
      status_(std::move(status)) {
  start_scheduler();
}

void RequestQueue::start_scheduler() {
  scheduler_.emplace(*slot_.engine(), SchedulerSettings{kMostPromptRows, kMostPromptRowsBesideDecoding,
                                                        std::bind_front(&RequestQueue::after_layer, this),
                                                        std::bind_front(&RequestQueue::after_pass, this), log_,
                                                        limits_.hold_seconds.has_value()});
  idle_time_ = {};
}

size_t RequestQueue::context_tokens() const {
  const auto capacity = slot_.capacity();
  return std::min(capacity->config.max_positions, capacity->plan.most_positions());
}

std::shared_ptr<Job> RequestQueue::prepare(ApiRequest api_request) {
  api_request.max_tokens = lesser(api_request.max_tokens, limits_.max_tokens);
  api_request.thinking_budget_tokens = lesser(api_request.thinking_budget_tokens, limits_.thinking_budget_tokens);
  const auto capacity = slot_.capacity();
  const ModelConfig& config = capacity->config;
  const MemoryPlan& plan = capacity->plan;
  size_t longest = 0;
  for (const ChatPrompt& prompt : api_request.prompts) {
    try {
      check_tokens(config, {}, prompt.ids.size());
      plan.rows_per_pass(prompt.ids.size());
    } catch (const Error& error) {
      throw prompt_too_long(error.what());
    }
    check_prompt(config, prompt.ids);
    plan.check_room_for(ImageMemory::of(prompt.images, config.hidden_width), prompt.ids.size());
    longest = std::max(longest, prompt.ids.size());
  }
  const size_t running_positions =
      std::min(longest * std::min(api_request.choices(), plan.sequences()), plan.most_positions());
  return std::make_shared<Job>(std::move(api_request), memory_, running_positions);
}

// It does not matter which API asks, or whether it streams.
std::shared_ptr<ReplyRecord> RequestQueue::record_for(const Job& job) {
  const ApiRequest& asked = job.api_request();
  RequestKey key(slot_.capacity()->weights);
  key.add_sampling(asked.sampling, asked.adjustments).add_text(asked.format_key);
  for (const size_t number :
       {asked.prompts.size(), asked.choices_per_prompt, asked.max_tokens.value_or(kNoTokenLimit),
        asked.thinking_budget_tokens.value_or(kNoTokenLimit), asked.top_logprobs.value_or(kNoTokenLimit),
        size_t{asked.is_chat}, size_t{asked.ends_after_one_call}, size_t{asked.scores_prompt}})
    key.add_number(number);
  for (const ChatPrompt& prompt : asked.prompts) key.add_prompt({prompt.ids, prompt.images});
  for (const std::string& stop : asked.stop_texts) key.add_text(stop);
  return std::make_shared<ReplyRecord>(store_, key.text(), asked.sampling);
}

std::shared_ptr<ReplyRecord> RequestQueue::record_for(const Job& job, std::string_view work_id) {
  return std::make_shared<ReplyRecord>(store_, RequestKey({}).add_text(work_id).text(), job.api_request().sampling);
}

void RequestQueue::submit(const std::shared_ptr<Job>& job, std::shared_ptr<ReplyRecord> record, Keeping keeping) {
  job->record = std::move(record);
  job->keeping = job->api_request().may_be_stored ? std::move(keeping) : Keeping{.is_sealed = true};
  enlist(job);
  std::vector<std::shared_ptr<Reply>> replies;
  replies.reserve(job->api_request().choices());
  for (size_t choice = 0; choice < job->api_request().choices(); ++choice)
    replies.push_back(std::make_shared<ChoiceReply>(*this, job, choice));
  const std::lock_guard lock(mutex_);
  if (is_closed_ || job->is_finished()) return;
  submitted_.insert(submitted_.end(), replies.begin(), replies.end());
  metrics_.update([](Metrics::Figures& figures) { ++figures.waiting; });
  submitted_changed_.notify_one();
}

size_t RequestQueue::count_jobs_of_clients(Urgency urgency) {
  size_t count = 0;
  std::erase_if(unanswered_, [&](const std::weak_ptr<Job>& known) {
    const std::shared_ptr<Job> job = known.lock();
    if (!job || job->is_dropped() || job->is_finished()) return true;
    count += job->api_request().urgency == Urgency::kAwaited && job->urgency() == urgency ? 1 : 0;
    return false;
  });
  return count;
}

void RequestQueue::enlist(const std::shared_ptr<Job>& job) {
  const ReplyRecord& record = *job->record;
  const std::lock_guard lock(mutex_);
  if (is_closed_) throw shutting_down();
  const bool is_full = count_jobs_of_clients(Urgency::kAwaited) >= places() + limits_.queued_requests;
  if (is_full && job->urgency() == Urgency::kAwaited && !record.is_resumed())
    throw HttpError(429, "the queue is full; try again later, or raise --queue", "rate_limit_exceeded");
  // It takes over from the attempt that went on unattended.
  for (const std::weak_ptr<Job>& known : unanswered_) {
    const std::shared_ptr<Job> earlier = known.lock();
    if (!earlier || earlier->urgency() == Urgency::kAwaited || earlier->record->key() != record.key()) continue;
    if (record.is_resumed() ? earlier->record->name() != record.name() : earlier->tokens() > 0) continue;
    earlier->abandon();
    earlier->record->pause();
  }
  unanswered_.push_back(job);
}

void RequestQueue::leave(Job& job) {
  std::unique_lock lock(mutex_);
  const bool has_room = count_jobs_of_clients(Urgency::kUnattended) < places() + limits_.queued_requests;
  if (!job.api_request().streams && has_room && limits_.unattended_seconds > 0) {
    job.set_urgency(Urgency::kUnattended);
    job.abandon_after(limits_.unattended_seconds);
    return job.record->release();
  }
  job.abandon();
  const bool was_watched = job.api_request().streams && !is_closed_;
  lock.unlock();
  was_watched ? job.record->drop() : job.record->pause();
}

void RequestQueue::limit_hold(Job& job, Stopwatch& held) const {
  const std::string fault = metrics_.fault();
  if (fault.empty()) held = {};
  if (!fault.empty() && job.tokens() == 0 && held.seconds() >= limits_.hold_seconds) job.fail({kTryLaterStatus, fault});
}

void RequestQueue::run(const Cancellation& stop, const std::function<std::shared_ptr<void>()>& mark_work) {
  try {
    std::shared_ptr<void> work;
    for (bool is_busy = false; !stop.requested();) {
      if (!is_busy) work.reset();
      if (!scheduler_ && !wait_for_engine()) continue;
      if (schedule_submitted(!is_busy || is_batch_resting()) && !work) work = mark_work();
      is_busy = is_batch_resting() || step();
      if (work) idle_time_ = {};
      publish_counts();
      if (!scheduler_) continue;
      save_usage_when_idle();
      if (!is_busy) unload_when_idle();
    }
  } catch (...) {
    fail_unanswered();
    if (scheduler_) slot_.engine()->save_usage();
    throw;
  }
  fail_unanswered();
  if (!scheduler_) return;
  scheduler_->end_all();
  slot_.engine()->save_usage();
}

// During a fault it tries even if nobody waits, so that its end is seen.
bool RequestQueue::wait_for_engine() {
  const bool has_fault = !metrics_.fault().empty();
  std::unique_lock lock(mutex_);
  std::erase_if(submitted_, std::mem_fn(&Reply::is_cancelled));
  const bool is_wanted =
      submitted_changed_.wait_for(lock, kIdleWait, [&] { return !has_fault && !submitted_.empty(); });
  lock.unlock();
  publish_counts();
  if ((!is_wanted && !has_fault) || !slot_.try_to_open()) return false;
  start_scheduler();
  return true;
}

// The engine is closed, since its open files would keep the drive from being mounted again.
void RequestQueue::hold_all(const ReadError& error) {
  status_("");
  slot_.report(error);
  const std::list<std::shared_ptr<Reply>> held = scheduler_->take_all();
  scheduler_.reset();
  slot_.close();
  const std::lock_guard lock(mutex_);
  submitted_.insert(submitted_.begin(), held.begin(), held.end());
}

void RequestQueue::unload_when_idle() {
  if (limits_.unload_seconds == 0 || idle_time_.seconds() < limits_.unload_seconds) return;
  scheduler_.reset();
  slot_.close();
  log_(fmt::format("idle for {}, so the memory is given back until the next request",
                   format_duration(limits_.unload_seconds)));
}

// A client often asks again at once, as an agent does after a tool's call, and would then wait for a whole pass.
bool RequestQueue::is_batch_resting() const {
  return scheduler_->urgency() == Urgency::kBatch && now_seconds() < batch_rests_until_seconds_;
}

bool RequestQueue::step() try {
  const std::optional<Urgency> urgency = scheduler_->urgency();
  const Stopwatch time;
  const bool is_busy = scheduler_->step();
  if (urgency == Urgency::kBatch) batch_pass_seconds_ = time.seconds();
  if (urgency == Urgency::kAwaited)
    batch_rests_until_seconds_ = now_seconds() + std::min(batch_pass_seconds_, kMostBatchRestSeconds);
  return is_busy;
} catch (const ReadError& error) {
  hold_all(error);
  return false;
}

RequestQueue::Pause RequestQueue::pause_admissions() {
  const std::lock_guard lock(mutex_);
  ++pauses_;
  return {this, [](RequestQueue* queue) {
            const std::lock_guard ending(queue->mutex_);
            --queue->pauses_;
            queue->submitted_changed_.notify_one();
          }};
}

bool RequestQueue::schedule_submitted(bool waits) {
  const auto is_ready = [this](const std::shared_ptr<Reply>& reply) {
    return pauses_ == 0 || reply->urgency() != Urgency::kBatch;
  };
  std::unique_lock lock(mutex_);
  if (waits) submitted_changed_.wait_for(lock, kIdleWait, [&] { return std::ranges::any_of(submitted_, is_ready); });
  return std::erase_if(submitted_, [&](const std::shared_ptr<Reply>& reply) {
           if (is_ready(reply)) scheduler_->submit(reply);
           return is_ready(reply);
         }) > 0;
}

void RequestQueue::after_layer(const PassProgress& progress) {
  const ReadCounters reads = slot_.read_counters();
  metrics_.update([&](Metrics::Figures& figures) {
    figures.reads = reads;
    figures.pass_seconds = std::max(figures.pass_seconds, pass_seconds_ + progress.seconds);
  });
  const auto [rows, later_rows, layers_done, seconds] = progress;
  const size_t layers = slot_.engine()->config().layers();
  const size_t passes = 1 + (later_rows > 0 ? divide_up(later_rows, rows) : 0);
  const double seconds_left = time_left_.seconds_after_layer(layers_done, layers, passes, seconds);
  if (layers_done == layers) return status_("");
  if (seconds < kQuietPassSeconds) return;
  const std::string work = rows > 0 ? fmt::format("a pass of {} prompt tokens", rows) : "the next token";
  status_(fmt::format("{}: layer {} of {}, {}{} left", work, layers_done, layers, format_duration(seconds_left),
                      later_rows > 0 ? fmt::format(" and {} further tokens", later_rows) : ""));
}

void RequestQueue::after_pass(const PhaseStats& stats) {
  has_unsaved_usage_ = true;
  const ReadCounters reads = slot_.read_counters();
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
  const auto is_waiting = [this](const std::weak_ptr<Job>& known) {
    const std::shared_ptr<Job> job = known.lock();
    return job && (!scheduler_ || !job->has_begun()) && !job->is_dropped() && !job->is_finished();
  };
  const std::lock_guard lock(mutex_);
  metrics_.update([&](Metrics::Figures& figures) {
    figures.running = scheduler_ ? scheduler_->running_count() : 0;
    figures.waiting = std::ranges::count_if(unanswered_, is_waiting);
  });
}

void RequestQueue::save_usage_when_idle() {
  if (!has_unsaved_usage_ || scheduler_->running_count() > 0 ||
      now_seconds() - saved_usage_seconds_ < kUsageIntervalSeconds)
    return;
  slot_.engine()->save_usage();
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
