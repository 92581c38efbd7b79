// Requests to the Hub: who gets the token, which failures are tried again, and when.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "storage/hub/http.h"
#include "storage/hub/repository.h"
#include "storage/hub/settings.h"

namespace millrace {

// A failed attempt that another may mend. with_retries() catches it, so it never leaves this layer.
struct RetryableError : std::exception {
  enum class Kind { kUnreachable, kTransient, kRateLimited, kStaleUrl, kIgnoredRange };

  RetryableError(Kind its_kind, std::string its_cause, std::optional<double> asked_seconds = std::nullopt)
      : kind(its_kind), cause(std::move(its_cause)), wait_seconds(asked_seconds) {}
  const char* what() const noexcept override { return cause.c_str(); }

  Kind kind;
  std::string cause;
  std::optional<double> wait_seconds;  // If the server has said how long to wait.
};

using RedirectFilter = std::function<bool(const HttpResponse& redirect, const Url& target)>;

// The Hub's rules for one attempt at a request: tokens, redirects, rate limits and the meaning of a status.
// Thread-safe.
class HubClient {
 public:
  explicit HubClient(HubOptions options);

  const HubOptions& options() const { return options_; }
  const Url& endpoint() const { return http_.settings().endpoint; }
  // `path` starts with a slash, and is encoded already.
  Url url_of(const std::string& path) const;
  bool has_been_answered() const { return answered_; }

  // Follows each redirect that `follows` accepts, or all if it is empty. A status that may pass is a RetryableError.
  HttpResponse send(HttpRequest request, BodyReader* reader, const Cancellation& cancellation,
                    const RedirectFilter& follows = {});

  // Explains a response that is no success. `subject` is what was asked for.
  [[noreturn]] void fail_for(const HttpResponse& response, const std::string& subject) const;

  // Many threads meet the same trouble at once, so a line that was just told is dropped.
  void tell(const std::string& line);

 private:
  HttpResponse exchange_with_a_good_token(HttpRequest request, BodyReader* reader, const Cancellation& cancellation);
  std::string explanation(const HttpResponse& response) const;
  void hold_back(const HttpResponse& response);
  void wait_for_turn(const Url& url, const Cancellation& cancellation);

  const HubOptions options_;
  HttpClient http_;
  HubTokens tokens_;
  std::atomic<bool> answered_ = false;

  struct RateLimit {
    double ends_seconds = 0;
    size_t waits = 0;  // In a row.
  };
  std::mutex limits_mutex_;
  std::map<std::string, RateLimit> limits_;  // By origin: the Hub's limit does not hold for its CDN.

  std::mutex notice_mutex_;
  std::map<std::string, double> told_seconds_;
};

// Null if the response is no redirect. One that cannot safely be followed is an Error.
std::optional<Url> redirect_target(const HttpResponse& response);

void sleep_until(double deadline_seconds, const Cancellation& cancellation);

// 1 s after the first failure, doubling up to `limit_seconds`.
double back_off_seconds(size_t earlier_failures, double limit_seconds);

// Repeats `attempt` until it ends without a RetryableError, and throws an Error about `subject` when it gives up.
// `progress` is any count that grows with useful work: an attempt that raised it is followed at once, and forgiven.
void with_retries(HubClient& client, const std::string& subject, const Cancellation& cancellation,
                  const std::function<void()>& attempt, const std::function<uint64_t()>& progress = {});

}  // namespace millrace
