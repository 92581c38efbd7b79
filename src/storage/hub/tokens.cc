#include "storage/hub/tokens.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace millrace {
namespace {

// A login may be halfway through writing its file.
HubToken read_token_or_none() try { return read_hub_token(); } catch (const Error&) {
  return {};
}

}  // namespace

std::string HubTokens::in_use() const {
  const std::lock_guard lock(mutex_);
  return in_use_;
}

std::optional<std::string> HubTokens::next_after(std::span<const std::string> refused) {
  // A file that changes at every look must not keep a request going for ever.
  constexpr size_t kMostTokens = 3;
  const auto is_untried = [&](const std::string& text) { return std::ranges::find(refused, text) == refused.end(); };
  const HubToken now = read_token_or_none();
  if (!now.text.empty() && is_untried(now.text) && refused.size() < kMostTokens) {
    const std::lock_guard lock(mutex_);
    std::erase_if(known_, [&](const HubToken& known) { return known.text == now.text; });
    known_.push_back(now);
    return now.text;
  }
  if (is_untried("")) return "";
  return std::nullopt;
}

bool HubTokens::adopt(const std::string& accepted) {
  const std::lock_guard lock(mutex_);
  return std::exchange(in_use_, accepted) != accepted;
}

std::string HubTokens::source() const {
  const std::lock_guard lock(mutex_);
  return known_.back().source;
}

bool HubTokens::any_appears_in(std::string_view text) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(known_, [&](const HubToken& known) {
    return !known.text.empty() && text.find(known.text) != std::string_view::npos;
  });
}

}  // namespace millrace
