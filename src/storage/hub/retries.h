#pragma once

#include <functional>
#include <string>

#include "storage/hub/hub_client.h"

namespace millrace {

// Repeats `attempt` until it ends without a RetryableError, and throws an Error about `subject` when it gives up.
// `progress` is any count that grows with useful work: an attempt that raised it is followed at once, and forgiven.
void with_retries(HubClient& client, const std::string& subject, const Cancellation& cancellation,
                  const std::function<void()>& attempt, const std::function<uint64_t()>& progress = {});

}  // namespace millrace
