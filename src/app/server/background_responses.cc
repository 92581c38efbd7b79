#include "app/server/background_responses.h"

#include <algorithm>
#include <cmath>

#include "app/apis/stored_response.h"
#include "engine/replies/conversation.h"

namespace millrace {
namespace {

// Another process may leave work behind at any time.
constexpr double kLookSeconds = 1;
// The pauses after these add up to 17 minutes.
constexpr size_t kMostFailures = 10;
constexpr auto kReaderPause = std::chrono::milliseconds(25);
constexpr double kCommentSeconds = 0.25;

bool is_cancelled(const StoredItem& response) { return Object::parse(response.head)["status"] == "cancelled"; }

HttpError cancellation() { return {kCancelledStatus, "cancelled"}; }

bool is_last_event(std::string_view event) {
  return event.starts_with("event: response.completed\n") || event.starts_with("event: response.incomplete\n") ||
         event.starts_with("event: response.failed\n");
}

// A comment, since an event would take a number that a restart could not give it again.
std::string progress_comment(const std::optional<PromptProgress>& progress) {
  const Object value = progress ? Object{{"prompt_progress", progress_object(*progress)}} : Object::object();
  return fmt::format(": {}\n\n", spell(value));
}

}  // namespace

struct BackgroundResponses::Running {
  Running(const Serving& serving, std::string its_id, WorkStore::Claim its_claim)
      : id(std::move(its_id)),
        claim(std::move(its_claim)),
        memory(serving.memory, RequestMemory::Use::kRequest),
        protocol(make_response_protocol(serving.model)) {}
  ~Running() {
    if (job) job->abandon();
    if (job && job->record) job->record->pause();
  }

  std::string id;
  WorkStore::Claim claim;
  RequestMemory::Lease memory;
  std::unique_ptr<ResponseProtocol> protocol;
  std::shared_ptr<Job> job;
  TextSink new_events;
  AnswerWriter out{new_events, AnswerWriter::Form::kEvents};
  int64_t events = 0;
};

BackgroundResponses::BackgroundResponses(const Serving& serving)
    : serving_(serving), thread_([this] { return step(); }, serving.log) {}

BackgroundResponses::~BackgroundResponses() = default;

void BackgroundResponses::wake() {
  may_have_news_ = true;
  thread_.wake();
}

BackgroundResponses::Sight BackgroundResponses::sight_of(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = sights_.find(id);
  return found == sights_.end() ? Sight() : found->second;
}

void BackgroundResponses::change_sight(const std::string& id, const std::function<void(Sight&)>& change) {
  const std::lock_guard lock(mutex_);
  Sight& sight = sights_[id];
  change(sight);
  if (sight.readers == 0 && !sight.has_begun) sights_.erase(id);
}

bool BackgroundResponses::has_begun(const std::string& id) { return sight_of(id).has_begun; }

bool BackgroundResponses::step() {
  if (may_have_news_.exchange(false) || since_look_.seconds() >= kLookSeconds) {
    since_look_ = {};
    serving_.store.tidy();
    take_up_stored();
  }
  running_.remove_if([this](Running& running) {
    if (follow(running)) return false;
    change_sight(running.id, [](Sight& sight) { sight = {sight.readers}; });
    return true;
  });
  return !running_.empty() || may_have_news_;
}

void BackgroundResponses::take_up_stored() {
  std::vector<StoredItem> items = serving_.store.list(kResponseKind, Need::kUnfinished);
  std::ranges::reverse(items);
  for (const StoredItem& item : items) {
    const bool has_room = running_.size() < serving_.queue.places() && !serving_.memory.is_half_full();
    const auto setback = setbacks_.find(item.id);
    const bool is_due = (has_room || sight_of(item.id).readers > 0) &&
                        (setback == setbacks_.end() || now_seconds() >= setback->second.next_attempt_seconds);
    if ((is_due || is_cancelled(item)) && Object::parse(item.head)["model"] == serving_.model.identity) take_up(item);
  }
}

void BackgroundResponses::take_up(const StoredItem& item) {
  WorkStore& store = serving_.store;
  WorkStore::Claim claim = store.claim(item.id);
  const std::string body = claim ? store.read_part(item.id, Track::kRequests) : "";
  if (body.empty()) return;
  Running& running = running_.emplace_back(serving_, item.id, std::move(claim));
  try {
    read_prompt_request(body, serving_.model, running.memory, [&](const Field& field) {
      ApiRequest api_request = running.protocol->read(field);
      api_request.streams = true;
      running.job = serving_.queue.prepare(std::move(api_request));
    });
    running.protocol->store_as(item, {});
    if (is_cancelled(item)) running.job->fail(cancellation());  // Its record is only replayed.
    std::shared_ptr<ReplyRecord> record = serving_.queue.record_for(*running.job, item.id);
    record->belong_to(item.id);
    serving_.queue.submit(running.job, std::move(record),
                          store.keeping_with(item.owner.empty() ? item.id : item.owner));
    running.protocol->begin(*running.job, running.out);
  } catch (const Error& error) {
    running_.pop_back();
    if (is_worth_a_retry(error)) return;
    change_head(store, item.id, [&](Object& head, Need& need) {
      head.update({{"status", "failed"}, {"error", error.what()}});
      need = Need::kWanted;
    });
    store.erase_owned_by(item.id);
    store.erase(item.id, Track::kRequests);
  }
}

// After a restart, the same tokens give the same events under the same numbers.
void BackgroundResponses::store_events(Running& running) {
  running.out.flush();
  const std::string text = std::exchange(running.new_events.text, {});
  std::vector<StoredPart> parts;
  for (size_t start = 0, end = 0; start < text.size(); start = end) {
    end = text.find("\n\n", start) + 2;
    parts.push_back({Track::kEvents, running.events++, text.substr(start, end - start)});
  }
  if (!parts.empty()) serving_.store.add(running.id, parts);
}

// A drive may come back, or the user may restart the server. That is worth a wait if there are tokens to lose.
bool BackgroundResponses::tries_again(const Running& running, const HttpError& failure) {
  if (is_worth_a_retry(failure)) return true;
  if (failure.status() == kCancelledStatus || running.job->tokens() == 0) return false;
  Setback& setback = setbacks_[running.id];
  setback.next_attempt_seconds = now_seconds() + std::exp2(setback.failures);
  return ++setback.failures <= kMostFailures;
}

bool BackgroundResponses::follow(Running& running) {
  Job& job = *running.job;
  const std::optional<StoredItem> item = serving_.store.find(running.id);
  if (!item) return false;
  if (is_cancelled(*item) && !job.is_finished()) job.fail(cancellation());
  const Job::Update update = job.wait(0);
  change_sight(running.id, [&](Sight& sight) {
    job.set_urgency(sight.readers > 0 ? Urgency::kAwaited : Urgency::kUnattended);
    sight.has_begun = job.has_begun() || job.tokens() > 0;
    if (update.progress || !update.deltas.empty())
      sight.progress = update.deltas.empty() ? update.progress : std::nullopt;
  });
  for (const Delta& delta : update.deltas) {
    running.protocol->add(job, delta, running.out);
    if (running.new_events.has_begun_answer()) store_events(running);
  }
  const bool is_put_off = update.failure && tries_again(running, *update.failure);
  if (update.is_over && !is_put_off)
    update.failure ? running.protocol->fail(*update.failure, running.out) : running.protocol->end(job, running.out);
  store_events(running);
  if (!update.is_over || is_put_off) return !is_put_off;
  store_final_response(serving_.store, running.id, *running.protocol);
  job.record->erase();
  setbacks_.erase(running.id);
  may_have_news_ = true;
  return false;
}

void BackgroundResponses::stream(HttpExchange& exchange, const std::string& id, int64_t first_event) {
  WorkStore& store = serving_.store;
  change_sight(id, [](Sight& sight) { ++sight.readers; });
  const std::shared_ptr<void> reading(nullptr, [&](void*) { change_sight(id, [](Sight& sight) { --sight.readers; }); });
  wake();
  exchange.send_part(kEventsType, "");
  for (Stopwatch silence;; std::this_thread::sleep_for(kReaderPause)) {
    exchange.check_connection();
    const std::optional<StoredItem> item = store.find(id);
    const bool is_over = !item || has_ended(store, *item);
    const Object head = item ? Object::parse(item->head) : Object{{"error", "the response was deleted"}};
    // The last event waits until the response can be retrieved as final.
    store.read(id, Track::kEvents, first_event, [&](const StoredPart& part) {
      if (!is_over && is_last_event(part.bytes)) return;
      exchange.send_part(kEventsType, part.bytes);
      first_event = part.number + 1;
      silence = {};
    });
    const bool is_left = !is_over && serving_.queue.is_closed();
    if (is_left || (is_over && !head.value("is_whole", false))) {
      AnswerWriter out(exchange, AnswerWriter::Form::kEvents);
      const std::string message = is_left ? "the server is shutting down; the response goes on once it is back"
                                          : head.value("error", "the response was cancelled");
      out.named_event({{"type", "error"}, {"code", "server_error"}, {"message", message}, {"param", nullptr}});
      out.flush();
    }
    if (is_over || is_left) return;
    const std::optional<PromptProgress> progress = sight_of(id).progress;
    if (silence.seconds() < (progress ? kCommentSeconds : serving_.keep_alive_seconds)) continue;
    exchange.send_part(kEventsType, progress_comment(progress));
    silence = {};
  }
}

}  // namespace millrace
