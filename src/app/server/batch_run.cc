#include "app/server/batch_run.h"

namespace millrace {

namespace {

constexpr double kLeastRestSeconds = 0.25;
constexpr double kMostRestSeconds = 600;

}  // namespace

struct BatchRun::Running {
  Running(RequestMemory& all_memory, BatchRequest its_request)
      : request(std::move(its_request)), memory(all_memory, RequestMemory::Use::kRequest) {}
  ~Running() {
    if (job) job->abandon();
    if (job && job->record) job->record->pause();
  }

  size_t new_tokens() const { return job->tokens() - recorded_tokens; }

  BatchRequest request;
  RequestMemory::Lease memory;
  std::unique_ptr<Protocol> protocol;
  std::shared_ptr<Job> job;
  size_t recorded_tokens = 0;
};

BatchRun::BatchRun(const Serving& serving, std::string owner, BatchLines lines, std::deque<BatchRequest> requests,
                   Settings settings)
    : serving_(serving),
      owner_(std::move(owner)),
      lines_(std::move(lines)),
      settings_(std::move(settings)),
      waiting_(std::move(requests)) {}

BatchRun::~BatchRun() = default;

void BatchRun::step(size_t places) {
  running_.remove_if([this](Running& running) { return collect(running); });
  const auto has_room = [&] {
    return running_.size() < std::min(places, most_places_) && (running_.empty() || !serving_.memory.is_half_full());
  };
  if (waiting_.empty() || !has_room() || now_seconds() < rests_until_seconds_) return;
  // Those that join a pass together share its reads.
  const RequestQueue::Pause together = serving_.queue.pause_admissions();
  for (size_t tries = waiting_.size(); tries > 0 && has_room() && !serving_.queue.is_closed(); --tries) start_next();
}

void BatchRun::start_next() {
  Running& running = running_.emplace_back(serving_.memory, std::move(waiting_.front()));
  waiting_.pop_front();
  if (!time_) time_.emplace();
  try {
    BatchLine line = read_batch_line(lines_, running.request.line, serving_.model, running.memory);
    line.api_request.prompts.front().marks = running.request.marks;
    running.protocol = std::move(line.protocol);
    running.job = serving_.queue.prepare(std::move(line.api_request));
    std::shared_ptr<ReplyRecord> record = serving_.queue.record_for(*running.job, settings_.id_of(running.request));
    record->belong_to(owner_);
    serving_.queue.submit(running.job, std::move(record), serving_.store.keeping_with(owner_, Need::kUnfinished));
    running.recorded_tokens = running.job->tokens();
  } catch (const Error& error) {
    BatchRequest request = std::move(running.request);
    running_.pop_back();
    if (!is_worth_a_retry(error)) return report_failure(request, {status_of(error), error.what()});
    waiting_.push_front(std::move(request));
    most_places_ = std::max<size_t>(running_.size(), 1);
  }
}

bool BatchRun::collect(Running& running) {
  Job& job = *running.job;
  const Job::Update update = job.wait(0);
  if (!update.is_over) return false;
  new_tokens_ += running.new_tokens();
  if (update.failure && is_worth_a_retry(*update.failure)) {
    waiting_.push_front(std::move(running.request));
    most_places_ = std::max<size_t>(std::min(most_places_, running_.size()), 2) - 1;
    return true;
  }
  if (update.failure) {
    if (settings_.attempts > 1 && now_seconds() >= rests_until_seconds_) {
      rest_seconds_ = std::clamp(2 * rest_seconds_, kLeastRestSeconds, kMostRestSeconds);
      rests_until_seconds_ = now_seconds() + rest_seconds_;
    }
    if (++running.request.failures < settings_.attempts) {
      waiting_.push_back(std::move(running.request));
    } else {
      report_failure(running.request, *update.failure);
    }
    return true;
  }
  rest_seconds_ = 0;
  report(running.request, 200, json_text([&](AnswerWriter& out) { running.protocol->whole(job, out); }), nullptr);
  job.record->erase();
  ++ended_requests_;
  ended_tokens_ += job.tokens();
  if (most_places_ < std::numeric_limits<size_t>::max()) ++most_places_;
  return true;
}

void BatchRun::report(const BatchRequest& request, int status, const std::string& body, const Object& error) const {
  const std::string id = settings_.id_of(request);
  const Object result = {{"id", id},
                         {"custom_id", request.custom_id},
                         {"response", {{"status_code", status}, {"request_id", id}, {"body", AnswerWriter::gap()}}},
                         {"error", error}};
  const std::string line = json_text([&](AnswerWriter& out) { out.value(result, [&](size_t) { out.raw(body); }); });
  settings_.on_result(request, line + "\n", status != 200);
}

void BatchRun::report_failure(const BatchRequest& request, const HttpError& error) const {
  const Object body = openai_error(error);
  report(request, error.status(), spell(body), {{"code", body["error"]["type"]}, {"message", error.what()}});
}

double BatchRun::tokens_per_second() const {
  size_t tokens = new_tokens_;
  for (const Running& running : running_) tokens += running.new_tokens();
  return time_ ? ratio(tokens, time_->seconds()) : 0;
}

std::optional<double> BatchRun::seconds_left() const {
  // The short replies end first, so those under way count as halfway to an end.
  double seen_tokens = static_cast<double>(ended_tokens_);
  for (const Running& running : running_) seen_tokens += static_cast<double>(running.job->tokens());
  const size_t halfway_requests = running_.size() / 2;
  constexpr double kUnknown = std::numeric_limits<double>::infinity();
  const double usual_tokens = ended_requests_ == 0
                                  ? kUnknown
                                  : std::max(ratio(ended_tokens_, ended_requests_),
                                             seen_tokens / static_cast<double>(ended_requests_ + halfway_requests));
  const auto tokens_left = [&](const BatchRequest& request, size_t done_tokens) {
    const double most_tokens = request.most_tokens ? static_cast<double>(*request.most_tokens) : kUnknown;
    const auto done = static_cast<double>(done_tokens);
    return std::min(most_tokens, std::max(usual_tokens, 1.25 * done)) - done;
  };
  double tokens = 0;
  for (const BatchRequest& request : waiting_) tokens += tokens_left(request, 0);
  for (const Running& running : running_) tokens += tokens_left(running.request, running.job->tokens());
  const double pace = tokens_per_second();
  return pace > 0 && tokens < kUnknown ? std::optional(tokens / pace) : std::nullopt;
}

}  // namespace millrace
