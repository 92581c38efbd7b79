#pragma once

#include "app/cli/console.h"
#include "base/cancellation.h"

namespace millrace {

// What Ctrl-C requests while an InterruptScope lives.
Cancellation& interruption();

// Long work, in which Ctrl-C is a cancellation. A second Ctrl-C, or one outside the scope, ends the process as usual.
class InterruptScope {
 public:
  explicit InterruptScope(LongWork::Output output = LongWork::Output::kThroughConsole);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  LongWork work_;
};

}  // namespace millrace
