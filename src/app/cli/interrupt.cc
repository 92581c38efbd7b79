#include "app/cli/interrupt.h"

#include <csignal>

namespace millrace {
namespace {

Cancellation by_keyboard;
struct sigaction outside_scope {};

void request_interruption(int /*signal*/) {
  by_keyboard.request();
  ::sigaction(SIGINT, &outside_scope, nullptr);
}

}  // namespace

Cancellation& interruption() { return by_keyboard; }

InterruptScope::InterruptScope(LongWork::Output output) : work_(output) {
  struct sigaction action {};
  ::sigaction(SIGINT, nullptr, &action);
  // A handler from outside may have a terminal to restore.
  if (action.sa_handler != request_interruption) outside_scope = action;
  if (outside_scope.sa_handler == SIG_IGN) outside_scope.sa_handler = SIG_DFL;
  action.sa_handler = request_interruption;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGINT, &action, nullptr);
}

InterruptScope::~InterruptScope() {
  ::sigaction(SIGINT, &outside_scope, nullptr);
  by_keyboard.clear();
}

}  // namespace millrace
