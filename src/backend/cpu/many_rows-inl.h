// Products with many rows, which share a decoded tile in the first-level cache.
#if defined(MILLRACE_MANY_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_MANY_ROWS_INL_H
#undef MILLRACE_MANY_ROWS_INL_H
#else
#define MILLRACE_MANY_ROWS_INL_H
#endif

#include <cstring>

#include "backend/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// Fills `decoded` in the order [vector][output][lane].
template <typename Decoder>
HWY_INLINE void decode_group(TileWeights<Decoder>& tile, size_t group, float* HWY_RESTRICT decoded) {
  MILLRACE_UNROLL
  for (size_t output = 0; output < kTileOutputs; ++output) {
    Vector vectors[kGroupVectors];
    tile.decode(output, group, vectors);
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors; ++index) {
      hn::Store(vectors[index], Wide(), decoded + (index * kTileOutputs + output) * kLanes);
    }
  }
}

template <typename Decoder>
HWY_NOINLINE void decode_tile(const Matrix& weights, TileWeights<Decoder>& HWY_RESTRICT tile, size_t first_group,
                              size_t end_group, float* HWY_RESTRICT decoded) {
  const size_t whole_groups = std::min(end_group, weights.columns / kGroupColumns);
  for (size_t group = first_group; group < whole_groups; ++group, decoded += kTileOutputs * kGroupColumns) {
    decode_group<Decoder>(tile, group, decoded);
  }
  if (whole_groups == end_group) return;
  alignas(64) std::byte padded[kTileOutputs][Decoder::kGroupBytes] = {};
  TileWeights<Decoder> last = tile;
  for (size_t output = 0; output < kTileOutputs; ++output) {
    const size_t offset = whole_groups * Decoder::kGroupBytes;
    std::memcpy(padded[output], tile.values[output] + offset, weights.row_bytes() - offset);
    last.values[output] = padded[output];
  }
  decode_group<Decoder>(last, 0, decoded);
}

// Fetches the weights of a coming tile, a cache line for each call of step(), so that the misses overlap arithmetic.
struct TilePrefetch {
  const std::byte* first_row;
  size_t row_bytes;
  size_t lines;
  size_t line = 0;

  HWY_INLINE void step() {
    if (line >= lines) return;
    prefetch(first_row, line % kTileOutputs * row_bytes + line / kTileOutputs * kCacheLineBytes);
    ++line;
  }
};

template <size_t kRows>
HWY_INLINE void multiply_tile(const float* decoded, const float* packed, size_t groups, TilePrefetch& coming,
                              float* totals) {
  const Wide d;
  TileSums<kRows> sums;
  for (size_t group = 0; group < groups; ++group) {
    coming.step();
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors; ++index, decoded += kTileOutputs * kLanes, packed += kRows * kLanes) {
      Vector inputs[kRows];
      MILLRACE_UNROLL
      for (size_t row = 0; row < kRows; ++row) inputs[row] = hn::Load(d, packed + row * kLanes);
      MILLRACE_UNROLL
      for (size_t output = 0; output < kTileOutputs; ++output) {
        const Vector weight = hn::Load(d, decoded + output * kLanes);
        MILLRACE_UNROLL
        for (size_t row = 0; row < kRows; ++row)
          sums.sums[row][output] = hn::MulAdd(weight, inputs[row], sums.sums[row][output]);
      }
    }
  }
  sums.add_to(totals, kMaxPanelOutputs);
}

// Runs one decoded tile past all the rows: whole tiles of them, then the rest as a smaller one.
template <size_t kRows = kTileRows>
HWY_NOINLINE void multiply_decoded(const float* decoded, const float* packed, size_t groups, size_t rows,
                                   TilePrefetch coming, float* totals) {
  for (; rows >= kRows; rows -= kRows, packed += kRows * groups * kGroupColumns, totals += kRows * kMaxPanelOutputs) {
    multiply_tile<kRows>(decoded, packed, groups, coming, totals);
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_decoded<kRows - 1>(decoded, packed, groups, rows, coming, totals);
  }
}

template <typename Decoder>
void multiply_from_tiles(const Matrix& weights, const float* packed, size_t rows, float* totals) {
  constexpr size_t kAheadOutputs = 2 * kTileOutputs;
  constexpr size_t kSegmentBytes = kSegmentGroups * Decoder::kGroupBytes;
  alignas(64) float decoded[kTileOutputs * kSegmentColumns];
  TileWeights<Decoder> tiles[kMaxPanelOutputs / kTileOutputs];
  for (size_t first_output = 0; first_output < weights.rows; first_output += kTileOutputs)
    tiles[first_output / kTileOutputs] = TileWeights<Decoder>(weights, first_output, 1);
  const size_t groups = divide_up(weights.columns, kGroupColumns);
  for (size_t first_group = 0; first_group < groups; first_group += kSegmentGroups) {
    const size_t end_group = std::min(groups, first_group + kSegmentGroups);
    for (size_t first_output = 0; first_output < weights.rows; first_output += kTileOutputs) {
      const bool wraps = first_output + kAheadOutputs >= weights.rows;
      const Matrix ahead = weights.row_range((first_output + kAheadOutputs) % weights.rows, 1);
      const size_t ahead_group = std::min(wraps ? end_group : first_group, groups - 1);
      if constexpr (std::is_same_v<Decoder, Mxfp4Decoder>) {
        for (size_t output = 0; output < kTileOutputs; ++output)
          prefetch(ahead.scales, output * weights.row_scale_bytes() + ahead_group);
      }
      // One line more for each row, since a segment need not start on a line.
      const TilePrefetch coming{ahead.values + ahead_group * Decoder::kGroupBytes, weights.row_bytes(),
                                kTileOutputs * (kSegmentBytes / kCacheLineBytes + 1)};
      decode_tile<Decoder>(weights, tiles[first_output / kTileOutputs], first_group, end_group, decoded);
      multiply_decoded(decoded, packed + first_group * kGroupColumns * rows, end_group - first_group, rows, coming,
                       totals + first_output);
    }
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
