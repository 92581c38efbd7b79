// One head of Kimi Delta Attention as the plain recurrence, so that a row's bits do not depend on where a pass began.
#if defined(MILLRACE_KDA_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_KDA_INL_H
#undef MILLRACE_KDA_INL_H
#else
#define MILLRACE_KDA_INL_H
#endif

#include <algorithm>

#include "compute/cpu/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// One position's operands of the recurrence, head_width floats each.
struct KdaStep {
  size_t width;
  float* query;
  float* key;
  float* value;
  float* decay;
  float update_rate;
};

// The sums over a strip's keys, in a product's order. update(key, index, cell) gives each cell its next value, which is
// then weighted by factors[key].
template <size_t kVectors, typename D, typename Update>
HWY_INLINE void sweep_strip(D d, size_t width, float* strip, const float* factors, Update update, hn::Vec<D>* totals) {
  constexpr size_t kStep = hn::MaxLanes(D());
  MILLRACE_UNROLL
  for (size_t index = 0; index < kVectors; ++index) totals[index] = hn::Zero(d);
  for (size_t first = 0; first < width; first += arithmetic::kChainTerms) {
    hn::Vec<D> chains[kVectors];
    MILLRACE_UNROLL
    for (auto& chain : chains) chain = hn::Zero(d);
    for (size_t key = first; key < std::min(width, first + arithmetic::kChainTerms); ++key) {
      const auto factor = hn::Set(d, factors[key]);
      hn::Vec<D> cells[kVectors];
      MILLRACE_UNROLL
      for (size_t index = 0; index < kVectors; ++index)
        cells[index] = update(key, index, hn::LoadU(d, strip + key * width + index * kStep));
      MILLRACE_UNROLL
      for (size_t index = 0; index < kVectors; ++index) {
        hn::StoreU(cells[index], d, strip + key * width + index * kStep);
        chains[index] = fused(factor, cells[index], chains[index]);
      }
    }
    MILLRACE_UNROLL
    for (size_t index = 0; index < kVectors; ++index) totals[index] = hn::Add(totals[index], chains[index]);
  }
}

// The state's value columns are independent, so it advances in strips of them.
template <size_t kVectors, typename D>
HWY_INLINE void advance_strip(D d, const KdaStep& step, size_t column, float* state, float* output) {
  using V = hn::Vec<D>;
  constexpr size_t kStep = hn::MaxLanes(D());
  const auto decay = [&](size_t key, size_t, V cell) HWY_ATTR {
    const V product = hn::Mul(cell, hn::Set(d, step.decay[key]));
    return hn::IfThenZeroElse(hn::Lt(hn::Abs(product), hn::Set(d, arithmetic::kLeastState)), product);
  };
  V updates[kVectors];
  sweep_strip<kVectors>(d, step.width, state + column, step.key, decay, updates);
  MILLRACE_UNROLL
  for (size_t index = 0; index < kVectors; ++index) {
    const V error = hn::Sub(hn::LoadU(d, step.value + column + index * kStep), updates[index]);
    updates[index] = hn::Mul(hn::Set(d, step.update_rate), error);
  }
  const auto learn = [&](size_t key, size_t index, V cell)
                         HWY_ATTR { return fused(hn::Set(d, step.key[key]), updates[index], cell); };
  V results[kVectors];
  sweep_strip<kVectors>(d, step.width, state + column, step.query, learn, results);
  MILLRACE_UNROLL
  for (size_t index = 0; index < kVectors; ++index) hn::StoreU(results[index], d, output + column + index * kStep);
}

inline void advance_state(const KdaStep& step, float* state, float* output) {
  constexpr size_t kVectors = 4;
  size_t column = 0;
  for (; column + kVectors * kLanes <= step.width; column += kVectors * kLanes) {
    advance_strip<kVectors>(Wide(), step, column, state, output);
  }
  for (; column + kLanes <= step.width; column += kLanes) advance_strip<1>(Wide(), step, column, state, output);
  for (; column < step.width; ++column) advance_strip<1>(Single(), step, column, state, output);
}

// The inputs of q, k or v for one head: those kept from earlier passes, then this pass's.
struct ConvWindow {
  Rows kept;
  Rows fresh;
  const float* taps;
  size_t tap_stride;

  const float* row(size_t index) const { return index < kept.count ? kept.row(index) : fresh.row(index - kept.count); }

  void convolve(size_t fresh_row, float* output) const {
    for_each_vector(fresh.width, [&](auto d, size_t at) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (size_t tap = 0; tap <= kept.count; ++tap) {
        sum = fused(hn::LoadU(d, taps + tap * tap_stride + at), hn::LoadU(d, row(fresh_row + tap) + at), sum);
      }
      hn::StoreU(hn::Mul(sum, sigmoid_of(d, sum)), d, output + at);
    });
  }

  void slide(size_t rows) const {
    for (size_t index = 0; rows > 0 && index < kept.count; ++index)
      std::copy_n(row(index + rows), kept.width, kept.row(index));
  }
};

inline void prepare_step(const KdaWeights& weights, size_t head, const float* input, KdaStep& step) {
  using arithmetic::kKdaNormEpsilon;
  using arithmetic::reciprocal_root;
  const size_t width = step.width;
  scale(reciprocal_root((dot(step.query, step.query, width) + kKdaNormEpsilon) * static_cast<float>(width)), step.query,
        width);
  scale(reciprocal_root(dot(step.key, step.key, width) + kKdaNormEpsilon), step.key, width);
  const float* logits = input + 3 * weights.width() + head * width;
  const float* bias = weights.decay_bias + head * width;
  for_each_vector(width, [&](auto d, size_t at) HWY_ATTR {
    const auto logit =
        hn::Mul(hn::Set(d, weights.decay_rate[head]), hn::Add(hn::LoadU(d, logits + at), hn::LoadU(d, bias + at)));
    const auto decay = exp_of(d, hn::Mul(hn::Set(d, weights.gate_lower_bound), sigmoid_of(d, logit)));
    hn::StoreU(decay, d, step.decay + at);
  });
  step.update_rate = arithmetic::sigmoid(input[4 * weights.width() + head]);
}

inline void run_kda_head(const KdaWeights& weights, size_t head, Rows input, const KdaSequence& sequence, Rows output,
                         float* scratch) {
  const size_t width = weights.head_width;
  const size_t kept_rows = weights.conv_taps - 1;
  float* state = sequence.state + head * (weights.state_floats() / weights.heads);
  input = input.rows(sequence.first_row, sequence.row_count);
  ConvWindow windows[3];
  for (size_t part = 0; part < 3; ++part) {
    const size_t column = part * weights.width() + head * width;
    windows[part] = {Rows::dense(state + (width + part * kept_rows) * width, kept_rows, width),
                     input.columns(column, width), weights.conv + column, 3 * weights.width()};
  }
  KdaStep step{width, scratch, scratch + width, scratch + 2 * width, scratch + 3 * width, 0};
  for (size_t row = 0; row < sequence.row_count; ++row) {
    if (row == sequence.committed_rows) {
      float* provisional_state = scratch + 4 * width;
      std::copy_n(state, width * width, provisional_state);
      state = provisional_state;
    }
    windows[0].convolve(row, step.query);
    windows[1].convolve(row, step.key);
    windows[2].convolve(row, step.value);
    prepare_step(weights, head, input.row(row), step);
    advance_state(step, state, output.row(sequence.first_row + row) + head * width);
  }
  for (const ConvWindow& window : windows) window.slide(sequence.committed_rows);
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
