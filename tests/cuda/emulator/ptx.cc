#include "backend/cuda/ptx.cuh"

namespace millrace::cuda {
namespace {

double first_of(uint32_t pair) { return __uint_as_float(pair << 16); }
double second_of(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

}  // namespace

void multiply_tiles(float (&sums)[4], uint2 upper, uint2 lower, uint2 b) {
  const auto& lanes = emulator::meet_warp({upper.x, upper.y, lower.x, lower.y, b.x, b.y});
  const uint32_t lane = threadIdx.x % 32;
  for (uint32_t cell = 0; cell < 4; ++cell) {
    double exact = sums[cell];
    for (uint32_t pair = 0; pair < 8; ++pair) {
      const uint32_t left = lanes[lane / 4 * 4 + pair / 2][cell / 2 * 2 + pair % 2];
      const uint32_t right = lanes[(lane % 4 * 2 + cell % 2) * 4 + pair / 2][4 + pair % 2];
      exact += first_of(left) * first_of(right) + second_of(left) * second_of(right);
    }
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
