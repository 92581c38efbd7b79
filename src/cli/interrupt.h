#pragma once

#include "base/cancellation.h"

namespace millrace {

// What Ctrl-C requests while an InterruptScope lives.
Cancellation& interruption();

// Turns Ctrl-C into a cancellation. A second Ctrl-C, or one outside the scope, ends the process as usual.
class InterruptScope {
 public:
  InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();
};

}  // namespace millrace
