#pragma once

#include <map>
#include <mutex>
#include <string>

#include "engine/engine.h"

namespace millrace {

// What /health and /metrics tell. Any thread may use it, and none waits for a pass.
class Metrics {
 public:
  struct Figures {
    bool is_loaded = false;
    std::string fault;  // Why all work is held, if it is.
    std::vector<DriveInfo> drives;
    size_t running = 0;  // Sequences.
    size_t waiting = 0;  // Requests of which nothing runs yet.
    uint64_t request_memory_bytes = 0;
    uint64_t passes = 0;
    uint64_t rows = 0;
    double pass_seconds = 0;  // With the pass that is under way.
    uint64_t prompt_tokens = 0;
    uint64_t cached_tokens = 0;
    uint64_t generated_tokens = 0;
    uint64_t drafted = 0;
    uint64_t accepted = 0;
    ReadCounters reads;
    std::map<int, uint64_t> answers;  // By status.
  };

  template <typename Change>
  void update(Change change) {
    const std::lock_guard lock(mutex_);
    change(figures_);
  }
  Figures figures() const;
  std::string fault() const;
  // In Prometheus's text format.
  std::string text() const;

 private:
  mutable std::mutex mutex_;
  Figures figures_;
};

}  // namespace millrace
