// Products with many rows, which share a decoded tile in the first-level cache.
#if defined(MILLRACE_MANY_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_MANY_ROWS_INL_H
#undef MILLRACE_MANY_ROWS_INL_H
#else
#define MILLRACE_MANY_ROWS_INL_H
#endif

#include <cstring>

#include "compute/cpu/tile-inl.h"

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

// The tiles that are decoded together, and that share each tile of input rows while it is in the first-level cache.
// AVX-512 would otherwise ask the second level for more than it can give.
constexpr size_t kBandTiles = HWY_TARGET == HWY_AVX3 ? 2 : 1;
constexpr size_t kBandOutputs = kBandTiles * kTileOutputs;
constexpr size_t kDecodedTileFloats = kTileOutputs * kSegmentColumns;

// What is fetched ahead, a cache line of each kind for each call of step(), so that the misses overlap arithmetic.
struct Fetches {
  // A coming band's weights.
  const std::byte* first_row = nullptr;
  size_t row_bytes = 0;
  size_t lines = 0;
  size_t line = 0;
  // The next segment's inputs, for the second-level cache.
  const float* inputs = nullptr;
  const float* inputs_end = nullptr;

  HWY_INLINE void step() {
    if (line < lines) {
      prefetch(first_row, line % kBandOutputs * row_bytes + line / kBandOutputs * kCacheLineBytes);
      ++line;
    }
    if (kBandTiles > 1 && inputs < inputs_end) {
      __builtin_prefetch(inputs, 0, 2);
      inputs += kCacheLineBytes / sizeof(float);
    }
  }
};

// With 32 registers, GCC would load a third of a tile's inputs again for each output.
HWY_INLINE Vector held(Vector vector) { return kHas32Registers ? in_register(vector) : vector; }

template <size_t kRows>
HWY_INLINE void multiply_tile(const float* decoded, const float* packed, size_t groups, Fetches& fetches,
                              float* totals) {
  const Wide d;
  TileSums<kRows> sums;
  for (size_t group = 0; group < groups; ++group) {
    fetches.step();
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors; ++index, decoded += kTileOutputs * kLanes, packed += kRows * kLanes) {
      Vector inputs[kRows];
      MILLRACE_UNROLL
      for (size_t row = 0; row < kRows; ++row) inputs[row] = held(hn::Load(d, packed + row * kLanes));
      MILLRACE_UNROLL
      for (size_t output = 0; output < kTileOutputs; ++output) {
        const Vector weight = held(hn::Load(d, decoded + output * kLanes));
        MILLRACE_UNROLL
        for (size_t row = 0; row < kRows; ++row)
          sums.sums[row][output] = held(hn::MulAdd(weight, inputs[row], sums.sums[row][output]));
      }
    }
  }
  sums.add_to(totals, kMaxPanelOutputs);
}

struct Band {
  const float* decoded;
  size_t tiles;
  size_t groups;
};

// Runs a decoded band past all the rows: whole tiles of them, then the rest as a smaller one.
template <size_t kRows = kTileRows>
HWY_NOINLINE void multiply_band(const Band& band, const float* packed, size_t rows, Fetches& shared_fetches,
                                float* totals) {
  const size_t input_floats = kRows * band.groups * kGroupColumns;
  Fetches fetches = shared_fetches;
  for (; rows >= kRows; rows -= kRows, packed += input_floats, totals += kRows * kMaxPanelOutputs) {
    for (size_t tile = 0; tile < (kBandTiles > 1 ? band.tiles : 1); ++tile) {
      multiply_tile<kRows>(band.decoded + tile * kDecodedTileFloats, packed, band.groups, fetches,
                           totals + tile * kTileOutputs);
    }
  }
  shared_fetches = fetches;
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_band<kRows - 1>(band, packed, rows, shared_fetches, totals);
  }
}

template <typename Decoder>
void multiply_from_tiles(const Matrix& weights, const float* packed, size_t rows, float* totals) {
  constexpr size_t kAheadOutputs = 2 * kTileOutputs;
  constexpr size_t kSegmentBytes = kSegmentGroups * Decoder::kGroupBytes;
  alignas(64) float decoded[kBandTiles * kDecodedTileFloats];
  TileWeights<Decoder> tiles[kMaxPanelOutputs / kTileOutputs];
  for (size_t first_output = 0; first_output < weights.rows; first_output += kTileOutputs)
    tiles[first_output / kTileOutputs] = TileWeights<Decoder>(weights, first_output, 1);
  const size_t groups = divide_up(weights.columns, kGroupColumns);
  const auto inputs_at = [&](size_t group) { return packed + std::min(group, groups) * kGroupColumns * rows; };
  // One line more for each row, since a segment need not start on a line.
  Fetches fetches{.row_bytes = weights.row_bytes(), .lines = kBandOutputs * (kSegmentBytes / kCacheLineBytes + 1)};
  for (size_t first_group = 0; first_group < groups; first_group += kSegmentGroups) {
    const size_t end_group = std::min(groups, first_group + kSegmentGroups);
    fetches.inputs = inputs_at(end_group < groups ? end_group : 0);
    fetches.inputs_end = inputs_at((end_group < groups ? end_group : 0) + kSegmentGroups);
    for (size_t first_output = 0; first_output < weights.rows; first_output += kBandOutputs) {
      const bool wraps = first_output + kAheadOutputs >= weights.rows;
      const Matrix ahead = weights.row_range((first_output + kAheadOutputs) % weights.rows, 1);
      const size_t ahead_group = std::min(wraps ? end_group : first_group, groups - 1);
      if constexpr (std::is_same_v<Decoder, Mxfp4Decoder>) {
        for (size_t output = 0; output < kBandOutputs; ++output)
          prefetch(ahead.scales, output * weights.row_scale_bytes() + ahead_group);
      }
      fetches.first_row = ahead.values + ahead_group * Decoder::kGroupBytes;
      fetches.line = 0;
      const Band band{decoded, std::min<size_t>(kBandTiles, divide_up(weights.rows - first_output, kTileOutputs)),
                      end_group - first_group};
      for (size_t tile = 0; tile < band.tiles; ++tile) {
        decode_tile<Decoder>(weights, tiles[first_output / kTileOutputs + tile], first_group, end_group,
                             decoded + tile * kDecodedTileFloats);
      }
      multiply_band(band, inputs_at(first_group), rows, fetches, totals + first_output);
    }
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
