// The elementary functions of Millrace's one arithmetic, and the constants that fix the order of its sums.
//
// Every result is a fixed sequence of IEEE float32 additions, multiplications and fused multiply-adds, so every
// processor can give the same bits. Libraries and GPUs differ in exp, division and roots, so those are written here in
// such steps too. reference.cc builds each operation from these, and docs/internals/exactness.md gives the reasons.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MILLRACE_ON_ANY_PROCESSOR __host__ __device__ inline
#else
#define MILLRACE_ON_ANY_PROCESSOR inline
#endif

namespace millrace::arithmetic {

// In a product, each run of this many terms is one chain of multiply-adds from zero. The chains' sums are added first
// to last.
inline constexpr size_t kChainTerms = 32;

// In a sum over one row, such as a norm's, term i goes to chain i % kSumLanes. The upper half of the chains is then
// added to the lower half, again and again.
inline constexpr size_t kSumLanes = 256;

// Attention cuts a context into at most this many parts of whole pages, which a GPU can work on side by side.
inline constexpr size_t kMaxContextParts = 128;

// Some GPUs cannot keep subnormal numbers, so whatever decays is cut to zero long before it would become one.
inline constexpr float kExpLimit = 74.5F;  // exp(-74.5) is about 2^-107.
inline constexpr float kLeastState = 0x1p-100F;

inline constexpr float kKdaNormEpsilon = 1e-6F;
inline constexpr float kRouteEpsilon = 1e-20F;

// Subtracting a float's bits from these gives its reciprocal, or its reciprocal root, to within 6%.
inline constexpr uint32_t kReciprocalSeed = 0x7ef311c7;
inline constexpr uint32_t kReciprocalRootSeed = 0x5f375a86;
inline constexpr int kNewtonSteps = 3;

// Adding this leaves the nearest whole number in the lowest bits.
inline constexpr float kRounder = 0x1.8p23F;
inline constexpr float kLog2OfE = 0x1.715476p0F;
inline constexpr float kLn2 = 0x1.62e43p-1F;
inline constexpr float kLn2Remainder = -0x1.05c61p-29F;
inline constexpr float kTanhSeriesLimit = 0.625F;

template <size_t kCount>
struct Polynomial {
  float terms[kCount];  // The highest power first.

  MILLRACE_ON_ANY_PROCESSOR float at(float x) const {
    float sum = terms[0];
    for (size_t index = 1; index < kCount; ++index) sum = fmaf(sum, x, terms[index]);
    return sum;
  }
};

// These two are fitted for the least relative error, which is below 5e-9.
//
// exp(x), for |x| <= ln(2) / 2.
constexpr Polynomial<7> exp_series() {
  return {{0x1.6a23fep-10F, 0x1.123a1p-7F, 0x1.5558f2p-5F, 0x1.555492p-3F, 0x1.fffffcp-2F, 1, 1}};
}

// (tanh(z) / z - 1) / x with x = z^2, for |z| < kTanhSeriesLimit.
constexpr Polynomial<5> tanh_series() {
  return {{-0x1.75e0e8p-8F, 0x1.52266ap-6F, -0x1.b83c52p-5F, 0x1.110726p-3F, -0x1.555532p-2F}};
}

MILLRACE_ON_ANY_PROCESSOR uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

MILLRACE_ON_ANY_PROCESSOR float float_of(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// 1 / x, for x from 2^-120 to 2^120.
MILLRACE_ON_ANY_PROCESSOR float reciprocal(float x) {
  float guess = float_of(kReciprocalSeed - bits_of(x));
  for (int step = 0; step < kNewtonSteps; ++step) guess = fmaf(guess, fmaf(-x, guess, 1), guess);
  return guess;
}

// 1 / sqrt(x), for a positive x.
MILLRACE_ON_ANY_PROCESSOR float reciprocal_root(float x) {
  float guess = float_of(kReciprocalRootSeed - (bits_of(x) >> 1));
  for (int step = 0; step < kNewtonSteps; ++step) guess = fmaf(0.5F * guess, fmaf(-(x * guess), guess, 1), guess);
  return guess;
}

// Zero below -kExpLimit, and constant above kExpLimit. NaN passes through, here and in all that follows.
MILLRACE_ON_ANY_PROCESSOR float exp(float x) {
  if (x < -kExpLimit) return 0;
  if (x > kExpLimit) x = kExpLimit;
  const float rounded = fmaf(x, kLog2OfE, kRounder);
  const float twos = rounded - kRounder;
  const float rest = fmaf(twos, -kLn2Remainder, fmaf(twos, -kLn2, x));
  const float power_of_two = float_of((bits_of(rounded) << 23) + bits_of(1));
  return power_of_two * exp_series().at(rest);
}

MILLRACE_ON_ANY_PROCESSOR float sigmoid(float x) { return x < -kExpLimit ? 0 : reciprocal(1 + exp(-x)); }

// A limit that values approach and never pass.
struct SoftCap {
  float cap;
  float inverse;

  MILLRACE_ON_ANY_PROCESSOR static SoftCap of(float cap) { return {cap, reciprocal(cap)}; }

  // cap * tanh(x / cap)
  MILLRACE_ON_ANY_PROCESSOR float apply(float x) const {
    const float size = fabsf(x * inverse);
    if (!(size < kTanhSeriesLimit)) return copysignf(cap * fmaf(-2, reciprocal(1 + exp(size + size)), 1), x);
    const float square = size * size;
    return fmaf(x * square, tanh_series().at(square), x);
  }
};

MILLRACE_ON_ANY_PROCESSOR float glu(float gate, float up, SoftCap gate_cap, SoftCap up_cap) {
  return (gate_cap.apply(gate) * sigmoid(gate)) * up_cap.apply(up);
}

// Both kinds of GELU are x sigmoid(x series(x^2)). Beyond this square, the sigmoid is within 1e-10 of 0 or 1.
inline constexpr float kGeluSquareLimit = 36;
using GeluSeries = Polynomial<7>;

constexpr GeluSeries tanh_gelu_series() { return {{0, 0, 0, 0, 0, 0x1.2444f2p-4F, 0x1.988454p0F}}; }

// Fitted to x (1 + erf(x / sqrt(2))) / 2, for an error below 8e-8.
constexpr GeluSeries erf_gelu_series() {
  return {{0x1.f15aa4p-29F, -0x1.1f0126p-22F, 0x1.0aa192p-17F, -0x1.cfb47ap-14F, -0x1.1471ccp-14F, 0x1.29a5bcp-4F,
           0x1.98845p0F}};
}

MILLRACE_ON_ANY_PROCESSOR float gelu(float x, const GeluSeries& series) {
  const float square = x * x;
  return x * sigmoid(x * series.at(square < kGeluSquareLimit ? square : kGeluSquareLimit));
}

MILLRACE_ON_ANY_PROCESSOR float rectified(float x) { return x < 0 ? 0 : x; }

// Orders as a position's scores do. -0 equals 0, and NaN comes above all numbers, so that it is chosen and shows.
inline constexpr uint32_t kRankOfNan = 0xffffffff;
MILLRACE_ON_ANY_PROCESSOR uint32_t rank_of_score(float score) {
  const uint32_t size = bits_of(score) & 0x7fffffff;
  if (size > 0x7f800000) return kRankOfNan;
  return bits_of(score) == size ? 0x80000000 + size : 0x80000000 - size;
}

// What an RMS norm multiplies a row by.
MILLRACE_ON_ANY_PROCESSOR float norm_factor(float sum_of_squares, size_t width, float epsilon) {
  return reciprocal_root(fmaf(sum_of_squares, reciprocal(static_cast<float>(width)), epsilon));
}

// One cell of KDA's state, a position later.
MILLRACE_ON_ANY_PROCESSOR float decayed(float cell, float decay) {
  const float product = cell * decay;
  return fabsf(product) < kLeastState ? 0 : product;
}

// For a few scores, such as those of the residuals.
MILLRACE_ON_ANY_PROCESSOR void apply_softmax(float* scores, size_t count) {
  float maximum = -INFINITY;
  for (size_t index = 0; index < count; ++index) maximum = fmaxf(maximum, scores[index]);
  float total = 0;
  for (size_t index = 0; index < count; ++index) total += scores[index] = exp(scores[index] - maximum);
  const float inverse_total = reciprocal(total);
  for (size_t index = 0; index < count; ++index) scores[index] *= inverse_total;
}

// `total` is the sum of the chosen experts' scores, in ascending number.
MILLRACE_ON_ANY_PROCESSOR float route_weight(float score, float total, float scaling_factor) {
  return scaling_factor * (score * reciprocal(total + kRouteEpsilon));
}

// `turn` is [cosine, sine].
MILLRACE_ON_ANY_PROCESSOR void turn_pair(const float* turn, float* pair) {
  const float first = pair[0];
  pair[0] = fmaf(first, turn[0], -(pair[1] * turn[1]));
  pair[1] = fmaf(first, turn[1], pair[1] * turn[0]);
}

// An MXFP4 block's scale. 255 stands for NaN.
MILLRACE_ON_ANY_PROCESSOR float mxfp4_scale(uint32_t byte) {
  return float_of(byte == 0 ? 0x00400000 : byte == 255 ? 0x7fc00000 : byte << 23);
}

// Joins the softmax-weighted sums of two stretches of a context, each of which is relative to its own largest score.
struct SoftmaxJoin {
  float maximum;
  float earlier_share;
  float later_share;

  MILLRACE_ON_ANY_PROCESSOR static SoftmaxJoin of(float earlier_maximum, float later_maximum) {
    const float maximum = fmaxf(earlier_maximum, later_maximum);
    return {maximum, exp(earlier_maximum - maximum), exp(later_maximum - maximum)};
  }
  MILLRACE_ON_ANY_PROCESSOR float join(float earlier, float later) const {
    return fmaf(later, later_share, earlier * earlier_share);
  }
};

}  // namespace millrace::arithmetic
