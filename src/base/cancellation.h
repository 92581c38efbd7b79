#pragma once

#include <atomic>
#include <exception>

namespace millrace {

class Cancelled : public std::exception {
 public:
  const char* what() const noexcept override { return "interrupted"; }
};

// Asks long work to stop. request() is safe from any thread and from a signal handler.
class Cancellation {
 public:
  void request() { requested_ = true; }
  void clear() { requested_ = false; }
  bool requested() const { return requested_.load(std::memory_order_relaxed); }
  void throw_if_requested() const {
    if (requested()) throw Cancelled();
  }

  static const Cancellation& never() {
    static const Cancellation instance;
    return instance;
  }

 private:
  std::atomic<bool> requested_ = false;
};

}  // namespace millrace
