#include "cli/interrupt.h"

#include <csignal>

namespace millrace {
namespace {

Cancellation by_keyboard;

}  // namespace

Cancellation& interruption() { return by_keyboard; }

InterruptScope::InterruptScope() {
  struct sigaction action {};
  action.sa_handler = [](int) { by_keyboard.request(); };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  ::sigaction(SIGINT, &action, nullptr);
}

InterruptScope::~InterruptScope() {
  std::signal(SIGINT, SIG_DFL);
  by_keyboard.clear();
}

}  // namespace millrace
