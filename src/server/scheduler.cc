#include "server/scheduler.h"

#include <algorithm>

#include "engine/generator.h"
#include "server/reply_writer.h"

namespace millrace {
namespace {

// A pass is never cut short, so these bound how long a client that has left holds its place, and how long a stream
// waits for its next token. Narrower passes would read all the experts more often.
constexpr size_t kMostPromptRows = 8192;
constexpr size_t kMostPromptRowsBesideDecoding = 2048;
// After such a pass, the streams have passes to themselves for this share of its time.
constexpr double kDecodingShare = 0.25;
// A prompt waits for another to save this many tokens that they share. Fewer cost less than a further pass.
constexpr size_t kTokensWorthWaitingFor = 1024;
constexpr double kQuietPassSeconds = 0.5;
constexpr double kUsageIntervalSeconds = 60;
constexpr auto kIdleWait = std::chrono::milliseconds(100);

HttpError shutting_down() { return {503, "the server is shutting down; send the request again once it is back"}; }

}  // namespace

// Clients know these words, and shorten their history when they see them.
HttpError prompt_too_long(std::string_view cause) {
  return {400, fmt::format("prompt is too long: {}", cause), "context_length_exceeded"};
}

struct Scheduler::Running {
  Running(Scheduler& owner, std::shared_ptr<Job> its_job, size_t its_choice, GenerationRequest its_request)
      : job(std::move(its_job)),
        choice(its_choice),
        request(std::move(its_request)),
        writer(*job, choice, owner.tokenizer_, owner.engine_.config().layers()),
        context{owner.engine_.model().new_sequence()},
        continuation(owner.engine_, context, request, writer) {}

  std::shared_ptr<Job> job;
  size_t choice;
  GenerationRequest request;
  ReplyWriter writer;
  Context context;
  Continuation continuation;
  size_t turn_rows = 0;
  bool is_suspect = false;  // It was in a pass that failed, and runs alone until it has a further token.
  size_t counted_tokens = 0;
};

Scheduler::Scheduler(Engine& engine, const Tokenizer& tokenizer, const SchedulerLimits& limits, RequestMemory& memory,
                     Metrics& metrics, Notice log, Notice status)
    : engine_(engine),
      tokenizer_(tokenizer),
      limits_(limits),
      memory_(memory),
      metrics_(metrics),
      log_(std::move(log)),
      status_(std::move(status)) {
  if (const auto end_of_sequence = tokenizer.special_id("[EOS]")) stop_tokens_.push_back(*end_of_sequence);
}

Scheduler::~Scheduler() = default;

std::shared_ptr<Job> Scheduler::submit(Ask ask) {
  size_t longest = 0;
  for (const ChatPrompt& prompt : ask.prompts) {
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
      std::min(longest * std::min(ask.choices(), engine_.sequences()), engine_.plan().most_positions());
  auto submitted = std::make_shared<Job>(std::move(ask), memory_, running_positions);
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

void Scheduler::run(const Cancellation& stop, const std::function<std::shared_ptr<void>()>& mark_work) {
  try {
    std::shared_ptr<void> work;
    for (bool is_busy = false; !stop.requested(); is_busy = step()) {
      if (!is_busy) work.reset();
      take_submitted(!is_busy);
      if (!work && !waiting_.empty()) work = mark_work();
    }
  } catch (...) {
    for (const Running& running : running_) running.job->fail(shutting_down());
    running_.clear();
    shut_down();
    throw;
  }
  shut_down();
}

void Scheduler::take_submitted(bool waits) {
  std::unique_lock lock(mutex_);
  if (waits && submitted_.empty()) submitted_changed_.wait_for(lock, kIdleWait);
  for (std::shared_ptr<Job>& job : submitted_) waiting_.push_back({std::move(job)});
  submitted_.clear();
}

// Returns whether there is more to do.
bool Scheduler::step() {
  retire();
  admit();
  retire();
  const size_t most_rows = rows_that_fit();
  publish();
  if (!running_.empty()) pass(choose_turns(most_rows));
  retire();
  publish();
  if (has_unsaved_usage_ && running_.empty() && now_seconds() - saved_usage_seconds_ > kUsageIntervalSeconds) {
    engine_.save_usage();
    has_unsaved_usage_ = false;
    saved_usage_seconds_ = now_seconds();
  }
  return !running_.empty() || !waiting_.empty();
}

size_t Scheduler::positions() const {
  size_t total = 0;
  for (const Running& running : running_) total += round_up(running.continuation.positions(), kPagePositions);
  return total;
}

// Whether a running sequence is about to save what this prompt would otherwise compute as well.
bool Scheduler::must_wait(const ChatPrompt& prompt) const {
  const SavedPrefixes* saved = engine_.saved_prefixes();
  if (saved == nullptr) return false;
  const size_t messages_end = prompt.marks.empty() ? prompt.ids.size() : prompt.marks.back();
  return std::any_of(running_.begin(), running_.end(), [&](const Running& running) {
    const std::vector<TokenId>& other = running.request.prompt;
    if (running.context.tokens.size() >= other.size()) return false;
    const auto shared = static_cast<size_t>(
        std::mismatch(other.begin(), other.end(), prompt.ids.begin(), prompt.ids.end()).first - other.begin());
    size_t coming = shared == other.size() ? shared : 0;
    for (const size_t mark : running.request.prefix_marks) coming = std::max(coming, mark <= shared ? mark : 0);
    if (coming <= running.context.tokens.size()) return false;
    const size_t held = saved->longest(prompt.ids);
    return coming > held && (coming >= messages_end || coming - held >= kTokensWorthWaitingFor);
  });
}

void Scheduler::admit() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const Ask& ask = next->job->ask();
    if (next->job->is_dropped() || next->next_choice == ask.choices()) {
      next = waiting_.erase(next);
      continue;
    }
    const ChatPrompt& prompt = ask.prompt_of(next->next_choice);
    const bool has_room =
        running_.empty() || (running_.size() < engine_.sequences() &&
                             engine_.plan().fits(positions() + prompt.ids.size(), running_.size() + 1));
    if (!has_room) return;
    if (!ask.scores_prompt && must_wait(prompt)) {
      ++next;
    } else {
      start(next->job, next->next_choice++);
    }
  }
}

void Scheduler::start(const std::shared_ptr<Job>& job, size_t choice) {
  const Ask& ask = job->ask();
  constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();
  GenerationRequest request{
      .prompt = ask.prompt_of(choice).ids,
      .max_new_tokens = std::min(ask.max_tokens.value_or(kNoLimit), limits_.max_tokens.value_or(kNoLimit)),
      .sampling = ask.sampling,
      .stop_tokens = stop_tokens_,
      .logits_for_prompt = ask.scores_prompt,
      .is_raw_text = !ask.is_chat,
      .draft_width = limits_.draft_width,
      .adjustments = ask.adjustments,
      .prefix_marks = ask.prompt_of(choice).marks};
  request.sampling.seed += choice % ask.choices_per_prompt;
  if (ask.is_chat) request.stop_tokens.push_back(ChatMarkers::of(tokenizer_).end_of_message);
  try {
    running_.emplace_back(*this, job, choice, std::move(request));
  } catch (const Error& error) {
    return job->fail({500, error.what()});
  }
  Running& running = running_.back();
  guard(running, [&] { running.continuation.start(positions()); });
  metrics_.update([&](Metrics::Figures& figures) {
    figures.prompt_tokens += running.request.prompt.size();
    figures.cached_tokens += running.context.tokens.size();
  });
  deliver(running);
}

// If the contexts have outgrown memory together, the longest gives way. One that is alone would do no better
// the next time, so it ends with what it has.
size_t Scheduler::rows_that_fit() {
  while (!running_.empty() && !engine_.plan().fits(positions(), running_.size())) {
    const auto longest = std::max_element(running_.begin(), running_.end(), [](const auto& left, const auto& right) {
      return left.continuation.positions() < right.continuation.positions();
    });
    if (running_.size() == 1) {
      longest->continuation.cut_short();
    } else {
      longest->job->fail({503, "the running contexts have outgrown memory; try again, or lower --parallel"});
    }
    retire();
  }
  return running_.empty() ? 0 : std::max(engine_.rows_per_pass(positions()), running_.size());
}

std::vector<Scheduler::Running*> Scheduler::choose_turns(size_t most_rows) {
  std::vector<Running*> members;
  std::vector<Running*> prompts;
  for (Running& running : running_) {
    running.turn_rows = std::min(most_rows, kMostPromptRows);
    if (running.is_suspect) return {&running};
    (running.continuation.rows_to_catch_up() > 0 ? prompts : members).push_back(&running);
  }
  if (members.empty() || prompts.empty()) owed_seconds_ = 0;
  if (owed_seconds_ > 0) return members;

  size_t rows_left =
      std::min(most_rows - members.size(), members.empty() ? kMostPromptRows : kMostPromptRowsBesideDecoding);
  std::stable_sort(prompts.begin(), prompts.end(), [](const Running* left, const Running* right) {
    return left->continuation.rows_to_catch_up() < right->continuation.rows_to_catch_up();
  });
  for (Running* running : prompts) {
    if (rows_left == 0) break;
    running->turn_rows = std::min(running->continuation.rows_to_catch_up(), rows_left);
    rows_left -= running->turn_rows;
    members.push_back(running);
  }
  return members;
}

void Scheduler::pass(const std::vector<Running*>& members) {
  std::vector<Turn> turns;
  size_t prompts = 0;
  size_t prompt_rows = 0;
  for (Running* running : members) {
    turns.push_back({&running->continuation, running->turn_rows});
    if (running->continuation.rows_to_catch_up() == 0) continue;
    ++prompts;
    prompt_rows += std::min(running->turn_rows, running->continuation.rows_to_catch_up());
  }
  const Stopwatch time;
  const auto update_metrics = [&] {
    const ReadCounters reads = engine_.read_counters();
    metrics_.update([&](Metrics::Figures& figures) {
      figures.reads = reads;
      figures.pass_seconds = pass_seconds_ + time.seconds();
    });
  };
  size_t layers_done = 0;
  try {
    const PhaseStats stats = take_turns(engine_, turns, positions(), [&] {
      update_metrics();
      show_progress(prompt_rows, ++layers_done, time.seconds());
    });
    metrics_.update([&](Metrics::Figures& figures) {
      ++figures.passes;
      figures.rows += stats.rows;
      figures.drafted += stats.drafted;
      figures.accepted += stats.accepted;
    });
    for (Running* running : members) deliver(*running);
  } catch (const Error& error) {
    log_(fmt::format("a pass failed: {}", error.what()));
    if (members.size() == 1) return members.front()->job->fail({500, error.what()});
    // Which of them is at fault shows when each runs alone.
    for (Running* running : members) {
      running->is_suspect = true;
      guard(*running, [&] { running->continuation.recover(); });
      deliver(*running);
    }
  }
  update_metrics();
  pass_seconds_ += time.seconds();
  has_unsaved_usage_ = true;
  if (prompts < members.size()) owed_seconds_ += (prompts > 0 ? kDecodingShare : -1) * time.seconds();
}

void Scheduler::show_progress(size_t prompt_rows, size_t layers_done, double seconds) const {
  const size_t layers = engine_.config().layers();
  if (layers_done == layers) return status_("");
  if (seconds < kQuietPassSeconds) return;
  const std::string work = prompt_rows > 0 ? fmt::format("a pass of {} prompt tokens", prompt_rows) : "the next token";
  status_(fmt::format("{}: layer {} of {}, {} left", work, layers_done, layers,
                      format_duration(seconds * ratio(layers - layers_done, layers_done))));
}

void Scheduler::guard(Running& running, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    log_(fmt::format("a request failed: {}", error.what()));
    running.job->fail({500, error.what()});
  }
}

void Scheduler::deliver(Running& running) {
  if (running.job->is_dropped() && !running.context.sequence.intact()) return;
  guard(running, [&] { running.continuation.deliver(); });
  const size_t tokens = running.continuation.generated_tokens();
  if (tokens > running.counted_tokens) running.is_suspect = false;
  metrics_.update([&](Metrics::Figures& figures) { figures.generated_tokens += tokens - running.counted_tokens; });
  running.counted_tokens = tokens;
}

void Scheduler::retire() {
  running_.remove_if([this](Running& running) {
    if (!running.continuation.is_finished() && !running.job->is_dropped()) return false;
    guard(running, [&] {
      const Generation generation = running.continuation.end();
      const auto& [reused_tokens, prefill, decode] = generation.stats;
      log_(fmt::format("prompt of {} tokens ({} reused) in {}; {} tokens in {}{}", running.request.prompt.size(),
                       reused_tokens, format_duration(prefill.seconds), generation.ids.size(),
                       format_duration(decode.seconds), running.job->is_dropped() ? "; not finished" : ""));
      if (!running.job->is_dropped()) running.job->finish(running.choice, running.writer.finish(generation));
    });
    return true;
  });
}

void Scheduler::publish() {
  const auto has_not_begun = [](const Waiting& waiting) {
    return waiting.next_choice == 0 && !waiting.job->is_dropped();
  };
  const std::lock_guard lock(mutex_);
  metrics_.update([&](Metrics::Figures& figures) {
    figures.running = running_.size();
    figures.waiting = submitted_.size() + std::count_if(waiting_.begin(), waiting_.end(), has_not_begun);
    figures.reads = engine_.read_counters();
  });
}

void Scheduler::shut_down() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
  }
  take_submitted(false);
  for (const Waiting& waiting : waiting_) waiting.job->fail(shutting_down());
  for (const Running& running : running_) running.job->fail(shutting_down());
  retire();
  engine_.save_usage();
}

}  // namespace millrace
