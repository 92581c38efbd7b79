#include "storage/hub/retries.h"

#include <algorithm>

#include "base/stopwatch.h"
#include "base/units.h"
#include "storage/hub/setback.h"

namespace millrace {
namespace {

constexpr double kMaxBackOffSeconds = 8;
// An hour of the Hub's windows.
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
