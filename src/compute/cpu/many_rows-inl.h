// Products with many rows. A slab of weights is decoded once, and all the rows pass it while it is in the first-level
// cache. Arithmetic is their limit.
#if defined(MILLRACE_MANY_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_MANY_ROWS_INL_H
#undef MILLRACE_MANY_ROWS_INL_H
#else
#define MILLRACE_MANY_ROWS_INL_H
#endif

#include "compute/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// A tile is some input rows by a strip of outputs, and its chains fill the registers.
constexpr size_t kStripVectors = kHas32Registers ? 4 : 2;
constexpr size_t kStripOutputs = kStripVectors * kLanes;
constexpr size_t kTileRows = 6;
constexpr size_t kSlabGroups = kSlabColumns / kGroupColumns;
static_assert(kMaxPanelOutputs % kStripOutputs == 0);

struct alignas(64) DecodedGroup {
  float weights[kGroupColumns][kStripOutputs];
  float scales[kStripOutputs];
};

// Brings a panel's coming weights to the second-level cache a few lines at a time, so that the misses overlap
// arithmetic. It takes a burst from each row in turn.
struct WeightPrefetcher {
  static constexpr size_t kBurstBytes = 4 * kCacheLineBytes;

  const std::byte* values;
  size_t row_bytes;
  size_t rows;
  size_t end_offset = 0;  // In each row.
  size_t offset = 0;
  size_t row = 0;

  HWY_INLINE void step() {
    if (offset >= end_offset) return;
    MILLRACE_UNROLL
    for (size_t line = 0; line < kBurstBytes; line += kCacheLineBytes)
      prefetch<2>(values, row * row_bytes + offset + line);
    if (++row < rows) return;
    row = 0;
    offset += kBurstBytes;
  }
};

template <size_t kRows>
HWY_INLINE void multiply_tile(std::span<const DecodedGroup> slab, const float* input, WeightPrefetcher& prefetcher,
                              float* totals) {
  const Wide d;
  for (const DecodedGroup& group : slab) {
    Vector chains[kRows][kStripVectors];
    MILLRACE_UNROLL
    for (size_t index = 0; index < kRows * kStripVectors; ++index)
      chains[index / kStripVectors][index % kStripVectors] = hn::Zero(d);
    _Pragma("GCC unroll 1") for (size_t first = 0; first < kGroupColumns; first += 8, input += 8) {
      prefetcher.step();
      MILLRACE_UNROLL
      for (size_t column = 0; column < 8; ++column) {
        Vector weights[kStripVectors];
        MILLRACE_UNROLL
        for (size_t index = 0; index < kStripVectors; ++index)
          weights[index] = in_register(hn::Load(d, group.weights[first + column] + index * kLanes));
        MILLRACE_UNROLL
        for (size_t row = 0; row < kRows; ++row) {
          const Vector factor = hn::Set(d, input[row * kSlabColumns + column]);
          MILLRACE_UNROLL
          for (size_t index = 0; index < kStripVectors; ++index)
            chains[row][index] = in_register(fused(weights[index], factor, chains[row][index]));
        }
      }
    }
    MILLRACE_UNROLL
    for (size_t index = 0; index < kRows * kStripVectors; ++index) {
      const Vector scales = hn::Load(d, group.scales + index % kStripVectors * kLanes);
      float* total = totals + index * kLanes;
      hn::Store(fused(chains[index / kStripVectors][index % kStripVectors], scales, hn::Load(d, total)), d, total);
    }
  }
}

// Runs all the rows past a decoded slab: whole tiles of them, then the rest as a smaller one.
template <size_t kRows = kTileRows>
HWY_NOINLINE void multiply_slab(std::span<const DecodedGroup> slab, const float* input, size_t rows,
                                WeightPrefetcher& shared_prefetcher, float* totals) {
  WeightPrefetcher prefetcher = shared_prefetcher;
  // A tile of one row has too few chains to keep the processor busy, so seven rows go as five and two.
  for (; rows >= kRows && (rows != kRows + 1 || kRows < kTileRows); rows -= kRows) {
    multiply_tile<kRows>(slab, input, prefetcher, totals);
    input += kRows * kSlabColumns;
    totals += kRows * kStripOutputs;
  }
  shared_prefetcher = prefetcher;
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_slab<kRows - 1>(slab, input, rows, shared_prefetcher, totals);
  }
}

// Decodes one group of up to kLanes rows into the strip's outputs from `first_output` on.
template <typename Decoder>
HWY_NOINLINE void decode_group(Decoder& decoder, LaneBytes values, size_t group, WeightPrefetcher& shared_prefetcher,
                               DecodedGroup& HWY_RESTRICT decoded, size_t first_output) {
  WeightPrefetcher prefetcher = shared_prefetcher;
  prefetcher.step();
  decoder.decode(values, group, [&](size_t column, Vector weights) HWY_ATTR {
    hn::Store(weights, Wide(), decoded.weights[column] + first_output);
  });
  hn::Store(decoder.scales(group), Wide(), decoded.scales + first_output);
  shared_prefetcher = prefetcher;
}

template <typename Decoder>
void multiply_many_rows(const Matrix& weights, const float* packed, Rows output) {
  constexpr size_t kAheadBytes = 2 * WeightPrefetcher::kBurstBytes;
  const size_t groups = divide_up(weights.columns, kGroupColumns);
  const size_t row_bytes = weights.row_bytes();
  const size_t strips = divide_up(weights.rows, kStripOutputs);
  const auto lanes_from = [&](size_t first) { return std::min(kLanes, weights.rows - std::min(first, weights.rows)); };
  Decoder decoders[kMaxPanelOutputs / kLanes];
  for (size_t first = 0; first < strips * kStripOutputs; first += kLanes)
    decoders[first / kLanes].start(weights.row_range(std::min(first, weights.rows), lanes_from(first)));
  // [strip][row][output]. The output's own rows lie a multiple of 4096 bytes apart, and would fight over cache sets.
  alignas(64) float totals[kMaxBlockRows * kMaxPanelOutputs];
  std::fill_n(totals, strips * output.count * kStripOutputs, 0.0F);
  DecodedGroup slab[kSlabGroups];
  WeightPrefetcher prefetcher{weights.values, row_bytes, weights.rows};

  for (size_t first_group = 0; first_group < groups; first_group += kSlabGroups) {
    const size_t slab_groups = std::min(kSlabGroups, groups - first_group);
    prefetcher.end_offset = std::min(row_bytes, first_group * Decoder::kGroupBytes + kAheadBytes);
    for (size_t strip = 0; strip < strips; ++strip) {
      for (size_t index = 0; index < kStripVectors * slab_groups; ++index) {
        const size_t first = strip * kStripOutputs + index / slab_groups * kLanes;
        const size_t group = first_group + index % slab_groups;
        const size_t offset = group * Decoder::kGroupBytes;
        const auto decode = [&](LaneBytes values) {
          decode_group(decoders[first / kLanes], values, group, prefetcher, slab[group - first_group],
                       first % kStripOutputs);
        };
        const LaneBytes values{weights.values + std::min(first, weights.rows - 1) * row_bytes + offset, row_bytes};
        if (lanes_from(first) == kLanes && offset + Decoder::kGroupBytes <= row_bytes) {
          decode(values);
        } else {
          const size_t size_bytes = std::min(Decoder::kGroupBytes, row_bytes - offset);
          decode(PaddedLanes<Decoder::kGroupBytes>(values, lanes_from(first), size_bytes).bytes());
        }
      }
      multiply_slab({slab, slab_groups}, packed + packed_offset(output.count, first_group), output.count, prefetcher,
                    totals + strip * output.count * kStripOutputs);
    }
  }
  for (size_t index = 0; index < strips * output.count; ++index) {
    const size_t first = index / output.count * kStripOutputs;
    std::copy_n(totals + index * kStripOutputs, std::min(kStripOutputs, weights.rows - first),
                output.row(index % output.count) + first);
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
