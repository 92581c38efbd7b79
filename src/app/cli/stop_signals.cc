#include "app/cli/stop_signals.h"

#include <csignal>
#include <cstdlib>

#include "app/options/command_line.h"
#include "app/terminal/console.h"

namespace millrace {
namespace {

constexpr std::chrono::milliseconds kStopTick(50);
constexpr double kPassGraceSeconds = 4;
constexpr double kExitDeadlineSeconds = 8;

std::atomic<StopSignals*> active_stop_signals = nullptr;

}  // namespace

// A terminal that closes may send SIGHUP twice.
void StopSignals::on_signal(int signal) {
  StopSignals* self = active_stop_signals;
  if (self == nullptr) return;
  if (self->stop_.requested() && signal != SIGHUP) self->is_forced_ = true;
  self->stop_.request();
}

StopSignals::StopSignals() : watcher_([this, ended = ended_.get_future()] { watch(ended); }) {
  active_stop_signals = this;
  struct sigaction action {};
  ::sigaction(SIGHUP, nullptr, &action);
  const bool is_under_nohup = action.sa_handler == SIG_IGN;
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (signal != SIGHUP || !is_under_nohup) ::sigaction(signal, &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  active_stop_signals = nullptr;
  ended_.set_value();
  watcher_.join();
}

void StopSignals::watch(const std::future<void>& ended) const {
  std::optional<Stopwatch> since_signal;
  while (ended.wait_for(kStopTick) != std::future_status::ready) {
    if (!stop_.requested()) continue;
    if (!since_signal) {
      since_signal.emplace();
      console().note("stopping within ten seconds; a second signal does not wait");
    }
    if (is_forced_ || !allows_for_passes_ || since_signal->seconds() > kPassGraceSeconds) interruption().request();
    if (since_signal->seconds() < kExitDeadlineSeconds) continue;
    // Every token is stored already, and no file is harmed by a kill.
    console().note("stopped without waiting any longer");
    std::_Exit(is_forced_ ? kExitInterrupted : 0);
  }
}

}  // namespace millrace
