#include "storage/hub/hub_client.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <thread>

#include "base/stopwatch.h"
#include "base/units.h"
#include "storage/hub/names.h"

namespace millrace {
namespace {

constexpr size_t kMaxRedirects = 10;
// Twice the length of the Hub's rate-limit window.
constexpr double kMaxWaitSeconds = 600;
constexpr double kMaxGuessedWaitSeconds = 60;
constexpr double kRepeatNoticeSeconds = 10;

std::optional<double> retry_after_seconds(const HttpResponse& response) {
  std::optional<double> seconds;
  if (const auto number = parse_whole(response.header("retry-after"))) {
    seconds = static_cast<double>(*number);
  } else if (const auto date = response.date_seconds("retry-after")) {
    seconds = *date - response.date_seconds("date").value_or(static_cast<double>(std::time(nullptr)));
  }
  if (!seconds) return std::nullopt;
  return std::clamp(*seconds, 0.0, kMaxWaitSeconds);
}

std::optional<double> rate_limit_seconds(const HttpResponse& response) {
  std::string limit = response.header("ratelimit");
  std::erase(limit, ' ');
  // The time to the window's end is rounded down.
  if (const auto reset = number_after(limit, ";t=")) return std::min(static_cast<double>(*reset) + 1, kMaxWaitSeconds);
  return retry_after_seconds(response);
}

bool may_pass(long status) { return status == 408 || (status >= 500 && status != 501); }

}  // namespace

HubClient::HubClient(HubOptions options)
    : options_(std::move(options)), http_(read_hub_settings()), tokens_(read_hub_token()) {}

Url HubClient::url_of(const std::string& path) const {
  const std::optional<Url> url = Url::parse(endpoint().text + path);
  if (!url) fail("no URL can be made for {}; check HF_ENDPOINT", quote(path));
  return *url;
}

HttpResponse HubClient::send(HttpRequest request, BodyReader* reader, const Cancellation& cancellation,
                             const RedirectFilter& follows) {
  for (size_t redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    wait_for_turn(request.url, cancellation);
    HttpResponse response = exchange_with_a_good_token(request, reader, cancellation);
    hold_back(response);
    if (may_pass(response.status)) {
      throw RetryableError(RetryableError::Kind::kTransient,
                           fmt::format("{} answered {}", request.url.server, response.status),
                           retry_after_seconds(response));
    }
    std::optional<Url> target = redirect_target(response);
    if (!target || (follows && !follows(response, *target))) return response;
    request.url = std::move(*target);
  }
  fail("{} redirects more than {} times; check HF_ENDPOINT", request.url.server, kMaxRedirects);
}

HttpResponse HubClient::exchange_with_a_good_token(HttpRequest request, BodyReader* reader,
                                                   const Cancellation& cancellation) {
  std::vector<std::string> refused;
  for (request.token = tokens_.in_use();;) {
    HttpResponse response = http_.exchange(request, reader, cancellation);
    answered_ = true;
    if (response.status == 401 && request.url.origin == endpoint().origin) {
      refused.push_back(request.token);
      const std::optional<std::string> next = tokens_.next_after(refused);
      if (!next) return response;
      request.token = *next;
      continue;
    }
    if (!refused.empty() && response.status < 400 && tokens_.adopt(request.token) && request.token.empty()) {
      tell(fmt::format("{} refuses the token in {}, which may have expired; going on without it", endpoint().server,
                       tokens_.source()));
    }
    return response;
  }
}

void HubClient::hold_back(const HttpResponse& response) {
  std::unique_lock lock(limits_mutex_);
  const double now = now_seconds();
  if (response.status != 429) {
    const auto found = limits_.find(response.url.origin);
    if (found != limits_.end() && found->second.ends_seconds <= now) limits_.erase(found);
    return;
  }
  RateLimit& limit = limits_[response.url.origin];
  const std::string cause = fmt::format("{} limits the rate of requests", response.url.server);
  const std::optional<double> asked_seconds = rate_limit_seconds(response);
  if (limit.ends_seconds > now) {
    limit.ends_seconds = std::max(limit.ends_seconds, now + asked_seconds.value_or(0));
  } else {
    const double wait_seconds = asked_seconds.value_or(back_off_seconds(limit.waits++, kMaxGuessedWaitSeconds));
    limit.ends_seconds = now + wait_seconds;
    lock.unlock();
    const bool token_helps = tokens_.in_use().empty() && response.url.origin == endpoint().origin;
    tell(fmt::format("{}; waiting {}{}", cause, format_duration(wait_seconds),
                     token_helps ? " (a token in HF_TOKEN raises the limit)" : ""));
  }
  throw RetryableError(RetryableError::Kind::kRateLimited, cause);
}

void HubClient::wait_for_turn(const Url& url, const Cancellation& cancellation) {
  while (true) {
    std::unique_lock lock(limits_mutex_);
    const auto found = limits_.find(url.origin);
    if (found == limits_.end() || found->second.ends_seconds <= now_seconds()) return;
    const double ends_seconds = found->second.ends_seconds;
    lock.unlock();
    sleep_until(ends_seconds, cancellation);
  }
}

// A server may repeat what it was sent, so words that could hold a token or a URL's signature are left out.
std::string HubClient::explanation(const HttpResponse& response) const {
  const std::string message = response.header("x-error-message");
  if (message.empty() || tokens_.any_appears_in(message) || message.find_first_of("=%") != std::string::npos ||
      response.url.origin != endpoint().origin) {
    return "";
  }
  return " with " + quote_remote(message);
}

void HubClient::fail_for(const HttpResponse& response, const std::string& subject) const {
  const std::string code = response.header("x-error-code");
  const std::string answer =
      fmt::format("{} answered {}{}", response.url.server, response.status, explanation(response));
  const std::string token_source = tokens_.source();
  if (response.status == 401 && !token_source.empty() && response.url.origin == endpoint().origin) {
    fail(
        "the token in {} is refused and may have expired, and {} cannot be read without one ({}); renew the token, "
        "and check the name",
        token_source, subject, answer);
  }
  const std::string get_access = token_source.empty()
                                     ? "set HF_TOKEN to a token that may read it"
                                     : fmt::format("check that the token in {} may read it", token_source);
  if (code == "GatedRepo") fail("{} is gated ({}); accept its terms on the Hub, and {}", subject, answer, get_access);
  if (code == "RevisionNotFound") fail("there is no revision for {} ({}); check the revision", subject, answer);
  if (code == "EntryNotFound") fail("there is no file {} ({}); check the repository and the revision", subject, answer);
  if (code == "RepoNotFound" || response.status == 401 || response.status == 404) {
    fail("{} is missing or private ({}); check the name, or {}", subject, answer, get_access);
  }
  if (response.status == 403) fail("access to {} is denied ({}); {}", subject, answer, get_access);
  if (response.status == 407)
    fail("the proxy wants a password; give it in the proxy's URL, as http://user:password@host");
  fail("cannot fetch {} ({}); check HF_ENDPOINT, or try again later", subject, answer);
}

void HubClient::tell(const std::string& line) {
  if (!options_.notice) return;
  const std::lock_guard lock(notice_mutex_);
  const double now = now_seconds();
  std::erase_if(told_seconds_, [&](const auto& told) { return now - told.second > kRepeatNoticeSeconds; });
  if (told_seconds_.emplace(line, now).second) options_.notice(line);
}

std::optional<Url> redirect_target(const HttpResponse& response) {
  const long status = response.status;
  if (status != 301 && status != 302 && status != 303 && status != 307 && status != 308) return std::nullopt;
  std::optional<Url> target = response.url.follow(response.header("location"));
  if (!target) fail("{} redirects to what is no plain http or https URL; check HF_ENDPOINT", response.url.server);
  if (response.url.secure && !target->secure) {
    fail("{} redirects from https to http, which is not safe; use another HF_ENDPOINT", response.url.server);
  }
  return target;
}

void sleep_until(double deadline_seconds, const Cancellation& cancellation) {
  constexpr double kStepSeconds = 0.05;
  while (true) {
    cancellation.throw_if_requested();
    const double left_seconds = deadline_seconds - now_seconds();
    if (left_seconds <= 0) return;
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(left_seconds, kStepSeconds)));
  }
}

double back_off_seconds(size_t earlier_failures, double limit_seconds) {
  return std::min(std::exp2(static_cast<double>(earlier_failures)), limit_seconds);
}

namespace {

constexpr double kMaxBackOffSeconds = 8;
// This many rate-limit windows make an hour.
constexpr size_t kMaxRateLimits = 12;
constexpr size_t kMaxRenewals = 5;

// Since the last progress.
struct Counts {
  size_t failures = 0;
  size_t rate_limits = 0;
  size_t renewals = 0;
};

// Throws if there have been too many of its kind.
double seconds_to_wait(const RetryableError& retryable, Counts& counts, HubClient& client, const std::string& subject) {
  const std::string failure = fmt::format("cannot fetch {}: {}", subject, retryable.cause);
  const size_t retries = client.options().retries;
  switch (retryable.kind) {
    case RetryableError::Kind::kIgnoredRange:  // RangeBody soon makes do.
      return 0;
    case RetryableError::Kind::kRateLimited:  // The client holds every thread back.
      if (counts.rate_limits++ < kMaxRateLimits) return 0;
      fail("{}; try again later, with a token in HF_TOKEN", failure);
    case RetryableError::Kind::kStaleUrl:
      if (counts.renewals++ < kMaxRenewals) return 0;
      fail("{}, also for new links; check that no proxy or firewall blocks it, or try again later", failure);
    case RetryableError::Kind::kUnreachable:
      // An outage in mid-download may pass, but a machine that is offline should hear so soon.
      if (counts.failures < (client.has_been_answered() ? retries : std::min<size_t>(retries, 1))) break;
      throw HubUnreachable(retryable.cause + "; check the network, HF_ENDPOINT and the proxy variables");
    case RetryableError::Kind::kTransient:
      if (counts.failures < retries) break;
      fail("{}; try again later", failure);
  }
  const double seconds = retryable.wait_seconds.value_or(back_off_seconds(counts.failures, kMaxBackOffSeconds));
  ++counts.failures;
  client.tell(fmt::format("{}; trying again in {}", retryable.cause, format_duration(seconds)));
  return seconds;
}

}  // namespace

void with_retries(HubClient& client, const std::string& subject, const Cancellation& cancellation,
                  const std::function<void()>& attempt, const std::function<uint64_t()>& progress) {
  Counts counts;
  while (true) {
    cancellation.throw_if_requested();
    const uint64_t before = progress ? progress() : 0;
    try {
      attempt();
      return;
    } catch (const RetryableError& retryable) {
      if (progress && progress() > before) {
        counts = {};
      } else {
        const double wait_seconds = seconds_to_wait(retryable, counts, client, subject);
        sleep_until(now_seconds() + wait_seconds, cancellation);
      }
    }
  }
}

}  // namespace millrace
