// What the environment says about the Hub: its address, the token, proxies and timeouts.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "storage/hub/url.h"

namespace millrace {

// What the environment says about reaching the Hub. An empty string is a setting left alone.
struct HubSettings {
  Url endpoint;            // Its text has no slash at the end.
  std::string http_proxy;  // Only what libcurl would overlook.
  std::string ca_bundle;
  std::string ca_folder;
  double stall_seconds = 30;
};

// Throws HubUnreachable if HF_HUB_OFFLINE forbids the network, and an Error for a setting that cannot be used.
HubSettings read_hub_settings();

// Both are empty if the user has none.
struct HubToken {
  std::string text;
  std::string source;  // For messages: a variable's name or a quoted path.
};

// Throws an Error for one that cannot be sent.
HubToken read_hub_token();

// Which token to send. A login can expire or be renewed in a download of days, and the Hub refuses a bad token even
// where it needs none. An empty token is none. Thread-safe.
class HubTokens {
 public:
  explicit HubTokens(HubToken first) : in_use_(first.text), known_{std::move(first)} {}

  std::string in_use() const;
  // What to try after these were refused: the user's token as it is now, and then none.
  std::optional<std::string> next_after(std::span<const std::string> refused);
  // Makes it the one in use, and returns whether that is a change.
  bool adopt(const std::string& accepted);

  // Where the user's latest token came from. Empty if there has been none.
  std::string source() const;
  bool any_appears_in(std::string_view text) const;

 private:
  mutable std::mutex mutex_;
  std::string in_use_;
  std::vector<HubToken> known_;  // The latest last.
};

}  // namespace millrace
