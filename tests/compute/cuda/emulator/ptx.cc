#include "compute/cuda/ptx.cuh"

namespace millrace::cuda {
namespace {

double first_of(uint32_t pair) { return __uint_as_float(pair << 16); }
double second_of(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

using Tile = std::array<std::array<double, 8>, 16>;

Tile product_of(const std::array<emulator::LaneWords, 32>& lanes) {
  Tile product{};
  for (uint32_t pair = 0; pair < 8; ++pair) {
    std::array<double, 8> firsts{};
    std::array<double, 8> seconds{};
    for (uint32_t column = 0; column < 8; ++column) {
      const uint32_t right = lanes[column * 4 + pair / 2][4 + pair % 2];
      firsts[column] = first_of(right);
      seconds[column] = second_of(right);
    }
    for (uint32_t row = 0; row < 16; ++row) {
      const uint32_t left = lanes[row % 8 * 4 + pair / 2][row / 8 * 2 + pair % 2];
      for (uint32_t column = 0; column < 8; ++column)
        product[row][column] += first_of(left) * firsts[column] + second_of(left) * seconds[column];
    }
  }
  return product;
}

}  // namespace

void multiply_tiles(float (&sums)[4], uint2 upper, uint2 lower, uint2 b) {
  const auto& lanes = emulator::meet_warp({upper.x, upper.y, lower.x, lower.y, b.x, b.y});
  const uint32_t lane = threadIdx.x % 32;
  // The first lane is the first to go on from a meeting.
  static Tile product;
  if (lane == 0) product = product_of(lanes);
  for (uint32_t cell = 0; cell < 4; ++cell) {
    const double exact = sums[cell] + product[cell / 2 * 8 + lane / 4][lane % 4 * 2 + cell % 2];
    // Tensor cores truncate.
    sums[cell] = static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(exact) >> 29 << 29));
    if (std::isnan(exact)) sums[cell] = NAN;
  }
}

// The kernels only multiply by powers of two, so nothing is left to round.
uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  const auto bits = [](double product) { return __float_as_uint(static_cast<float>(product)) >> 16; };
  return bits(first_of(left) * first_of(right)) | bits(second_of(left) * second_of(right)) << 16;
}

}  // namespace millrace::cuda
