#include "storage/hub/file_locations.h"

#include <algorithm>
#include <ctime>
#include <limits>

#include "base/stopwatch.h"

namespace millrace {
namespace {

constexpr double kForEver = std::numeric_limits<double>::infinity();
constexpr double kExpiryMarginSeconds = 60;
constexpr std::chrono::milliseconds kCancellationInterval(50);

// By the server's clock, since ours may be wrong. Where the time makes no sense, a refusal will tell.
double usable_seconds(const Url& signed_url, const HttpResponse& response) {
  const std::optional<uint64_t> expires = number_after("&" + signed_url.query, "&Expires=");
  if (!expires) return kForEver;
  const double now = response.date_seconds("date").value_or(static_cast<double>(std::time(nullptr)));
  const double lifetime_seconds = static_cast<double>(*expires) - now;
  if (lifetime_seconds <= 0) return kForEver;
  return lifetime_seconds - std::min(kExpiryMarginSeconds, lifetime_seconds / 2);
}

}  // namespace

FileLocations::Entry FileLocations::resolve(const Url& url, const std::string& subject,
                                            const Cancellation& cancellation) {
  // A mirror may send us on to the Hub itself.
  const auto stays_on_hub = [&](const HttpResponse& /*redirect*/, const Url& next) {
    return next.origin == client_.endpoint().origin || next.path.find("/resolve/") != std::string::npos;
  };
  // No Range, or the signature would hold for that range alone.
  const HttpResponse response = client_.send({.url = url, .head_only = true}, nullptr, cancellation, stays_on_hub);
  const std::optional<Url> target = redirect_target(response);
  const bool lacks_head = response.status == 405 || response.status == 501;
  if (!target && !response.succeeded() && !lacks_head) client_.fail_for(response, subject);
  const Url& source = target ? *target : response.url;
  return {.location = {source}, .renew_at_seconds = now_seconds() + usable_seconds(source, response)};
}

FileLocations::Location FileLocations::find(const Url& url, const std::string& subject,
                                            const Cancellation& cancellation) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[url.text];
  while (entry.being_resolved) {
    cancellation.throw_if_requested();
    resolved_.wait_for(lock, kCancellationInterval);
    if (entry.retryable) throw RetryableError(*entry.retryable);
  }
  if (now_seconds() < entry.renew_at_seconds) return entry.location;

  entry.being_resolved = true;
  entry.retryable.reset();
  const uint64_t generation = entry.location.generation + 1;
  lock.unlock();
  const auto publish = [&](Entry outcome) {
    lock.lock();
    entry = std::move(outcome);
    entry.location.generation = generation;
    resolved_.notify_all();
  };
  try {
    publish(resolve(url, subject, cancellation));
  } catch (const RetryableError& retryable) {
    publish({.retryable = retryable});
    throw;
  } catch (...) {
    publish({});
    throw;
  }
  return entry.location;
}

void FileLocations::forget(const Url& url, const Location& refused) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[url.text];
  if (entry.location.generation == refused.generation) entry.renew_at_seconds = 0;
}

}  // namespace millrace
