// One row times MXFP4 with AVX-512, where the lookups take nearly as long as memory does to deliver. The two overlap
// only if the fetches are spread evenly among the lookups. It sums in the order of the other products.
#if defined(MILLRACE_MXFP4_ONE_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_MXFP4_ONE_ROW_INL_H
#undef MILLRACE_MXFP4_ONE_ROW_INL_H
#else
#define MILLRACE_MXFP4_ONE_ROW_INL_H
#endif

#include "compute/cpu/few_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// For whole segments only.
HWY_NOINLINE inline void multiply_one_row_by_mxfp4(const Matrix& weights, const float* input, float* totals) {
  constexpr size_t kAheadBytes = 1024;
  constexpr size_t kLineGroups = kCacheLineBytes / Mxfp4Decoder::kGroupBytes;
  static_assert(kLineGroups == kTileOutputs, "each of a line's groups fetches for one output");
  const Matrix mxfp4{WeightFormat::kMxfp4, weights.rows, weights.columns, weights.values, weights.scales};
  const size_t groups = mxfp4.columns / kGroupColumns;
  const size_t quarter = divide_up(mxfp4.rows, kTileOutputs);
  const TileWeights<Mxfp4Decoder> first_tile(mxfp4, 0, quarter);
  for (size_t offset = 0; offset < kAheadBytes; offset += kCacheLineBytes) {
    MILLRACE_UNROLL
    for (size_t output = 0; output < kTileOutputs; ++output) {
      if (offset < 2 * kCacheLineBytes) prefetch(first_tile.scales[output], offset);
      prefetch(first_tile.values[output], offset);
    }
  }

  for (size_t first_output = 0; first_output < quarter; ++first_output) {
    TileWeights<Mxfp4Decoder> tile(mxfp4, first_output, quarter);
    float tile_totals[kTileOutputs] = {};
    const float* packed = input;
    for (size_t segment = 0; segment < groups; segment += kSegmentGroups) {
      MILLRACE_UNROLL
      for (const std::byte* scales : tile.scales) prefetch(scales, segment + 2 * kCacheLineBytes);
      TileSums<1> sums;
      for (size_t line = segment; line < segment + kSegmentGroups; line += kLineGroups) {
        MILLRACE_UNROLL
        for (size_t index = 0; index < kLineGroups; ++index) {
          prefetch(tile.values[index], line * Mxfp4Decoder::kGroupBytes + kAheadBytes);
          multiply_group<false>(tile, line + index, packed, 0, sums);
        }
      }
      sums.add_to(tile_totals, kTileOutputs);
    }
    for (size_t output = 0; output < kTileOutputs; ++output)
      totals[output * quarter + first_output] = tile_totals[output];
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
