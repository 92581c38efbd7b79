#include "app/server/live_answer.h"

namespace millrace {
namespace {

constexpr double kConnectionCheckSeconds = 0.1;
constexpr double kProgressSeconds = 0.25;

int answer_whole(const Serving& serving, HttpExchange& exchange, Protocol& protocol, Job& job) {
  Stopwatch held;
  for (Job::Update update; !update.is_over; exchange.check_connection()) {
    serving.queue.limit_hold(job, held);
    update = job.wait(kConnectionCheckSeconds);
    if (update.failure) throw HttpError(*update.failure);
  }
  AnswerWriter out(exchange, AnswerWriter::Form::kJson);
  protocol.whole(job, out);
  out.flush();
  return 200;
}

int answer_as_stream(const Serving& serving, HttpExchange& exchange, Protocol& protocol, Job& job) {
  const double keep_alive_seconds = serving.keep_alive_seconds;
  AnswerWriter out(exchange, protocol.stream_form());
  protocol.begin(job, out);
  out.flush();
  std::optional<PromptProgress> progress;  // Until it is sent.
  for (Stopwatch silence, held;;) {
    serving.queue.limit_hold(job, held);
    const Job::Update update = job.wait(std::min(kConnectionCheckSeconds, keep_alive_seconds));
    exchange.check_connection();
    const uint64_t earlier_bytes = out.written_bytes();
    const auto is_silent = [&] { return out.written_bytes() == earlier_bytes; };
    for (const Delta& delta : update.deltas) protocol.add(job, delta, out);
    if (update.is_over) {
      update.failure ? protocol.fail(*update.failure, out) : protocol.end(job, out);
      out.flush();
      return update.failure ? update.failure->status() : 200;
    }
    if (update.progress) progress = update.progress;
    const bool has_progress = progress && protocol.shows_progress() && silence.seconds() >= kProgressSeconds;
    if (is_silent() && (has_progress || silence.seconds() >= keep_alive_seconds)) protocol.keep_alive(progress, out);
    if (is_silent()) continue;
    out.flush();
    progress.reset();
    silence = {};
  }
}

}  // namespace

int answer_live(const Serving& serving, HttpExchange& exchange, Protocol& protocol, Job& job) try {
  const int status = job.api_request().streams ? answer_as_stream(serving, exchange, protocol, job)
                                               : answer_whole(serving, exchange, protocol, job);
  if (status == 200) exchange.confirm_delivery();
  status == 200 || status == kCancelledStatus ? job.record->erase() : job.record->pause();
  return status;
} catch (const Disconnected&) {
  serving.queue.leave(job);
  throw;
} catch (...) {
  job.abandon();
  job.record->pause();
  throw;
}

}  // namespace millrace
