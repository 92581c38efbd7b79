#pragma once

#include <chrono>
#include <future>
#include <thread>

namespace millrace {

// A thread that a hung drive may block for ever. Its owner tells it to stop; the destructor then waits only briefly,
// so the thread must share ownership of all that it touches.
class IoThread {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  template <typename Body>
  explicit IoThread(Body body) {
    std::promise<void> ended;
    ended_ = ended.get_future();
    thread_ = std::thread([body = std::move(body), ended = std::move(ended)]() mutable {
      body();
      ended.set_value();
    });
  }
  IoThread(IoThread&&) = default;
  ~IoThread() { join_or_abandon(brief_deadline()); }

  static Deadline brief_deadline() { return std::chrono::steady_clock::now() + std::chrono::milliseconds(200); }

  void join_or_abandon(Deadline deadline) {
    if (!thread_.joinable()) return;
    if (ended_.wait_until(deadline) == std::future_status::ready) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }

 private:
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace millrace
