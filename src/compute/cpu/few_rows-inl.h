// Products with few rows, which take their weights straight from registers.
#if defined(MILLRACE_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_FEW_ROWS_INL_H
#undef MILLRACE_FEW_ROWS_INL_H
#else
#define MILLRACE_FEW_ROWS_INL_H
#endif

#include "compute/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// Up to this many rows, decoding again for each tile of rows is quicker than storing a decoded tile.
template <typename Decoder>
constexpr size_t kMaxDirectRows = HWY_TARGET == HWY_AVX3 ? (std::is_same_v<Decoder, PackedDecoder> ? kTileRows : 8)
                                  : std::is_same_v<Decoder, PackedDecoder> ? 2 * kTileRows
                                  : !std::is_same_v<Decoder, Mxfp4Decoder> ? 3 * kTileRows
                                  : kHas32Registers                        ? 4
                                                                           : 2;

// MXFP4's groups are so small that a segment's are fetched together.
template <typename Decoder>
constexpr bool kPrefetchesByGroup = !std::is_same_v<Decoder, Mxfp4Decoder>;

// Moves `packed` on to the next group.
template <bool kMayPatch, typename Decoder, size_t kRows>
HWY_INLINE void multiply_group(TileWeights<Decoder>& tile, size_t group, const float*& packed, size_t ahead_bytes,
                               TileSums<kRows>& sums) {
  MILLRACE_UNROLL
  for (size_t output = 0; output < kTileOutputs; ++output) {
    if constexpr (kPrefetchesByGroup<Decoder>) {
      prefetch(tile.values[output], group * Decoder::kGroupBytes + ahead_bytes);
    }
    Vector decoded[kGroupVectors];
    tile.template decode<kMayPatch>(output, group, decoded);
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors * kRows; ++index) {
      Vector& sum = sums.sums[index % kRows][output];
      sum = hn::MulAdd(decoded[index / kRows], hn::Load(Wide(), packed + index * kLanes), sum);
    }
  }
  packed += kRows * kGroupColumns;
}

// One segment of one tile, for whole tiles of rows and then the rest as a smaller one.
template <typename Decoder, size_t kRows>
HWY_INLINE void multiply_segment(TileWeights<Decoder>& tile, size_t first_group, size_t end_group, const float* packed,
                                 size_t rows, size_t ahead_bytes, float* totals) {
  for (; rows >= kRows; rows -= kRows, totals += kRows * kTileOutputs) {
    const TileWeights<Decoder> at_start = tile;
    TileSums<kRows> sums;
    // Patches are rare, and testing each group for them would cost a packed product all that its size saves.
    for (size_t group = first_group; group < end_group;) {
      for (const size_t patched = tile.next_patched_group(end_group); group < patched; ++group)
        multiply_group<false>(tile, group, packed, ahead_bytes, sums);
      if constexpr (TileWeights<Decoder>::kPacked) {
        if (group < end_group) multiply_group<true>(tile, group++, packed, ahead_bytes, sums);
      }
    }
    sums.add_to(totals, kTileOutputs);
    if (rows > kRows) tile = at_start;
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_segment<Decoder, kRows - 1>(tile, first_group, end_group, packed, rows, ahead_bytes, totals);
  }
}

// Memory is the limit here, and serves long streams best. So a tile takes one row from each quarter of the panel.
template <typename Decoder>
HWY_NOINLINE void multiply_from_registers(const Matrix& weights, const float* packed, size_t rows, float* totals) {
  const size_t ahead_bytes = rows == 1 && Decoder::kGroupBytes >= kCacheLineBytes ? 256 : 1024;
  const size_t groups = weights.columns / kGroupColumns;
  const size_t quarter = divide_up(weights.rows, kTileOutputs);
  for (size_t first_output = 0; first_output < quarter; ++first_output) {
    TileWeights<Decoder> tile(weights, first_output, quarter);
    float tile_totals[kMaxDirectRows<Decoder> * kTileOutputs] = {};
    for (size_t first_group = 0; first_group < groups; first_group += kSegmentGroups) {
      if constexpr (!kPrefetchesByGroup<Decoder>) {
        MILLRACE_UNROLL
        for (size_t output = 0; output < kTileOutputs; ++output) {
          prefetch(tile.scales[output], first_group + 2 * kCacheLineBytes);
          MILLRACE_UNROLL
          for (size_t offset = 0; offset < kSegmentGroups * Decoder::kGroupBytes; offset += kCacheLineBytes) {
            prefetch(tile.values[output], first_group * Decoder::kGroupBytes + ahead_bytes + offset);
          }
        }
      }
      multiply_segment<Decoder, std::min(kTileRows, kMaxDirectRows<Decoder>)>(
          tile, first_group, std::min(groups, first_group + kSegmentGroups),
          packed + first_group * kGroupColumns * rows, rows, ahead_bytes, tile_totals);
    }
    for (size_t index = 0; index < rows * kTileOutputs; ++index) {
      totals[index / kTileOutputs * kMaxPanelOutputs + index % kTileOutputs * quarter + first_output] =
          tile_totals[index];
    }
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
