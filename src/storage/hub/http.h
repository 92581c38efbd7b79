#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "storage/hub/settings.h"
#include "storage/hub/url.h"

namespace millrace {

struct HttpRequest {
  Url url;
  bool head_only = false;
  std::string range;  // "first-last", or empty for all.
  std::string token;  // Or empty for none.
};

struct HttpResponse {
  Url url;
  long status = 0;
  std::map<std::string, std::string> headers;  // By lower-case name.

  // Empty if there is none.
  std::string header(const std::string& name) const;
  // A header's date, in Unix time.
  std::optional<double> date_seconds(const std::string& name) const;
  bool succeeded() const { return status >= 200 && status < 300; }
};

// Receives a successful response. Either call may throw.
class BodyReader {
 public:
  virtual ~BodyReader() = default;
  virtual void begin(const HttpResponse& response) = 0;
  // False hangs up, which is no failure.
  virtual bool take(std::span<const std::byte> bytes) = 0;
};

// Single exchanges over connections that stay open. Only the endpoint's origin gets the token. Thread-safe.
class HttpClient {
 public:
  explicit HttpClient(HubSettings settings);
  ~HttpClient();

  const HubSettings& settings() const { return settings_; }

  // Follows no redirect. A network failure is a RetryableError, or HubUnreachable if trying again is of no use.
  HttpResponse exchange(const HttpRequest& request, BodyReader* reader, const Cancellation& cancellation);

 private:
  struct Channel;
  std::unique_ptr<Channel> take_channel();

  const HubSettings settings_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Channel>> idle_;
};

}  // namespace millrace
