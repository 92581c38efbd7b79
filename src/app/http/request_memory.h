#pragma once

#include <atomic>
#include <cstdint>

namespace millrace {

// The server's part of the memory budget. Whatever a client causes is counted here before it is allocated.
class RequestMemory {
 public:
  // Each use may fill more of the memory than the one before it. So a large request cannot cut an answer short or keep
  // others from connecting.
  enum class Use : uint8_t { kRequest, kAnswer, kConnection };

  // One holder's share, for one thread at a time.
  class Lease {
   public:
    Lease(RequestMemory& memory, Use use) : memory_(memory), use_(use) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    uint64_t bytes() const { return bytes_; }
    // Holds this much from now on, or returns false and changes nothing.
    bool try_hold(uint64_t bytes) { return change(bytes, bytes_); }
    // As try_hold(), but throws an HttpError that says whether waiting would help. It then releases all that it held in
    // the same step, so that if several requests outgrow the memory together, one of them can go on.
    void hold(uint64_t bytes);

   private:
    bool change(uint64_t bytes, uint64_t fallback_bytes);

    RequestMemory& memory_;
    Use use_;
    uint64_t bytes_ = 0;
    bool was_large_ = false;
  };

  explicit RequestMemory(uint64_t total_bytes);

  uint64_t held_bytes() const { return held_bytes_; }
  // Work that can wait leaves the other half to clients that cannot.
  bool is_half_full() const { return held_bytes_ > total_bytes_ / 2; }

 private:
  uint64_t limit_bytes(Use use, uint64_t lease_bytes) const;

  uint64_t total_bytes_;
  std::atomic<uint64_t> held_bytes_ = 0;
};

}  // namespace millrace
