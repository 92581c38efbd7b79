#pragma once

#include <cstdint>

namespace millrace {

// SplitMix64. Unlike <random>'s distributions, it gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  // One of many independent streams under a seed.
  Random(uint64_t seed, uint64_t stream) : state_(scramble(scramble(seed + kStep) + stream)) {}

  uint64_t next() { return scramble(state_ += kStep); }
  // In [0, 1).
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  // In [0, bound), for bounds far below 2^64.
  uint64_t below(uint64_t bound) { return next() % bound; }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

  static uint64_t scramble(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  uint64_t state_;
};

}  // namespace millrace
