// What both ways of multiplying share: the order of summation, and a tile's weights and sums.
#if defined(MILLRACE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_TILE_INL_H
#undef MILLRACE_TILE_INL_H
#else
#define MILLRACE_TILE_INL_H
#endif

#include <algorithm>
#include <type_traits>

#include "compute/cpu/decode-inl.h"
#include "compute/cpu/packed_decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

constexpr size_t kSegmentGroups = kSegmentColumns / kGroupColumns;

// A tile's sums fill the registers.
constexpr size_t kTileOutputs = 4;
constexpr size_t kTileRows = kHas32Registers ? 6 : 3;

constexpr size_t kCacheLineBytes = 64;

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE void add_lane_sums(const Vector* sums, float* totals) {
  for (size_t output = 0; output < kTileOutputs; ++output) totals[output] += hn::GetLane(sums[output]);
}

#else

template <typename D>
HWY_INLINE void add_quads(D d, hn::Vec<D> quads, float* totals) {
  if constexpr (hn::MaxLanes(D()) == kTileOutputs) {
    hn::StoreU(hn::Add(hn::LoadU(d, totals), quads), d, totals);
  } else {
    const hn::Half<D> half;
    add_quads(half, hn::Add(hn::LowerHalf(half, quads), hn::UpperHalf(half, quads)), totals);
  }
}

// totals[i] += the lanes of sums[i], by the same tree for all four.
HWY_INLINE void add_lane_sums(const Vector* sums, float* totals) {
  const Wide d;
  const hn::Repartition<uint64_t, Wide> pairs;
  const auto first =
      hn::BitCast(pairs, hn::Add(hn::InterleaveLower(d, sums[0], sums[1]), hn::InterleaveUpper(d, sums[0], sums[1])));
  const auto second =
      hn::BitCast(pairs, hn::Add(hn::InterleaveLower(d, sums[2], sums[3]), hn::InterleaveUpper(d, sums[2], sums[3])));
  add_quads(d,
            hn::Add(hn::BitCast(d, hn::InterleaveLower(pairs, first, second)),
                    hn::BitCast(d, hn::InterleaveUpper(pairs, first, second))),
            totals);
}

#endif

template <size_t kRows>
struct TileSums {
  Vector sums[kRows][kTileOutputs];

  HWY_INLINE TileSums() {
    MILLRACE_UNROLL
    for (size_t index = 0; index < kRows * kTileOutputs; ++index)
      sums[index / kTileOutputs][index % kTileOutputs] = hn::Zero(Wide());
  }
  HWY_INLINE void add_to(float* totals, size_t stride) const {
    MILLRACE_UNROLL
    for (size_t row = 0; row < kRows; ++row) add_lane_sums(sums[row], totals + row * stride);
  }
};

// The weight rows of one tile. Past the matrix's end its last row repeats, and those sums are dropped. Each row's
// groups are decoded once and in order; to decode some again, keep a copy.
template <typename Decoder>
struct TileWeights {
  static constexpr bool kPacked = std::is_same_v<Decoder, PackedDecoder>;

  const std::byte* values[kTileOutputs];
  std::conditional_t<kPacked, PackedRowCursor, const std::byte*> scales[kTileOutputs];

  TileWeights() = default;
  HWY_INLINE TileWeights(const Matrix& weights, size_t first_output, size_t spacing) {
    MILLRACE_UNROLL
    for (size_t output = 0; output < kTileOutputs; ++output) {
      const Matrix row = weights.row_range(std::min(first_output + output * spacing, weights.rows - 1), 1);
      values[output] = row.values;
      if constexpr (kPacked) {
        scales[output] = PackedRowCursor(row);
      } else {
        scales[output] = row.scales;
      }
    }
  }

  // The first group still to come in which some row has a patch, or else `end_group`.
  HWY_INLINE size_t next_patched_group(size_t end_group) const {
    if constexpr (kPacked) {
      MILLRACE_UNROLL
      for (const PackedRowCursor& row : scales) end_group = std::min(end_group, row.next_patched_group());
    }
    return end_group;
  }

  template <bool kMayPatch = true>
  HWY_INLINE void decode(size_t output, size_t group, Vector* decoded) {
    const std::byte* bytes = values[output] + group * Decoder::kGroupBytes;
    if constexpr (kPacked) {
      Decoder::template decode<kMayPatch>(bytes, Decoder::table_of(scales[output]), group, scales[output], decoded);
    } else {
      Decoder::decode(bytes, std::is_same_v<Decoder, Mxfp4Decoder> ? scales[output] + group : nullptr, decoded);
    }
  }
};

// Takes a number, since the address may lie past the weights' end.
HWY_INLINE void prefetch(const std::byte* base, size_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
