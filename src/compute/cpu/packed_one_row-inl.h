// One row times packed BF16, which is most of a decode pass. Decoding takes nearly as long as memory does to deliver,
// so this loop has no instruction to spare. It sums in the order of the other products.
#if defined(MILLRACE_PACKED_ONE_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_PACKED_ONE_ROW_INL_H
#undef MILLRACE_PACKED_ONE_ROW_INL_H
#else
#define MILLRACE_PACKED_ONE_ROW_INL_H
#endif

#include "compute/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// Hides where a value came from. GCC would otherwise trade one counter for five, and spill the tables to hold inputs.
template <typename Word>
HWY_INLINE Word opaque(Word word) {
  asm volatile("" : "+r"(word));
  return word;
}

class OneRowTile {
 public:
  HWY_INLINE OneRowTile(TileWeights<PackedDecoder>& tile, const float* input) : tile_(tile), input_(input) {
    MILLRACE_UNROLL
    for (size_t output = 0; output < kTileOutputs; ++output) {
      values_[output] = tile.values[output];
      tables_[output] = PackedDecoder::table_of(tile.scales[output]);
    }
  }

  HWY_INLINE void multiply(size_t groups, float* totals) {
    const size_t row_bytes = groups * kPackedGroupBytes;
    size_t patched_offset = tile_.next_patched_group(groups) * kPackedGroupBytes;
    while (offset_ < row_bytes) {
      const size_t end_offset = std::min(row_bytes, offset_ + kSegmentGroups * kPackedGroupBytes);
      TileSums<1> sums;
      for (;;) {
        for (const size_t stop = std::min(end_offset, patched_offset); HWY_LIKELY(offset_ < stop);)
          add_group<false>(sums);
        if (HWY_LIKELY(offset_ == end_offset)) break;
        add_group<true>(sums);
        patched_offset = tile_.next_patched_group(groups) * kPackedGroupBytes;
      }
      sums.add_to(totals, kTileOutputs);
    }
  }

 private:
  static constexpr size_t kAheadBytes = 768;

  template <bool kMayPatch>
  HWY_INLINE void add_group(TileSums<1>& sums) {
    offset_ = opaque(offset_);
    MILLRACE_UNROLL
    for (size_t output = 0; output < kTileOutputs; ++output) {
      prefetch(values_[output], offset_ + kAheadBytes);
      Vector decoded[kGroupVectors];
      PackedDecoder::decode<kMayPatch>(values_[output] + offset_, tables_[output], offset_ / kPackedGroupBytes,
                                       tile_.scales[output], decoded);
      if constexpr (!kHas32Registers) input_ = opaque(input_);
      Vector& sum = sums.sums[0][output];
      MILLRACE_UNROLL
      for (size_t index = 0; index < kGroupVectors; ++index)
        sum = in_register(hn::MulAdd(decoded[index], hn::Load(Wide(), input_ + index * kLanes), sum));
    }
    offset_ += kPackedGroupBytes;
    input_ += kGroupColumns;
  }

  TileWeights<PackedDecoder>& tile_;
  const std::byte* values_[kTileOutputs];
  PackedDecoder::Table tables_[kTileOutputs];
  const float* input_;
  size_t offset_ = 0;  // Into each row's values.
};

HWY_NOINLINE inline void multiply_one_row_by_packed(const Matrix& weights, const float* input, float* totals) {
  const Matrix packed{
      WeightFormat::kPackedBf16, weights.rows, weights.columns, weights.values, weights.scales, weights.patches};
  const size_t quarter = divide_up(packed.rows, kTileOutputs);
  for (size_t first_output = 0; first_output < quarter; ++first_output) {
    TileWeights<PackedDecoder> tile(packed, first_output, quarter);
    float tile_totals[kTileOutputs] = {};
    OneRowTile(tile, input).multiply(packed.columns / kGroupColumns, tile_totals);
    for (size_t output = 0; output < kTileOutputs; ++output)
      totals[output * quarter + first_output] = tile_totals[output];
  }
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
