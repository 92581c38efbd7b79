#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "storage/hub/settings.h"

namespace millrace {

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
