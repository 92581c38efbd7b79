// Products of float32 rows with weights in any format.
//
// Every output is summed in one order. The columns are cut into segments. Within a segment each lane runs one chain of
// multiply-adds, a fixed tree adds the lanes, and the segments' sums are added first to last. A few rows take their
// weights straight from registers and many share a decoded tile, but both follow that order and so give the same bits.
#if defined(MILLRACE_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_PRODUCT_INL_H
#undef MILLRACE_PRODUCT_INL_H
#else
#define MILLRACE_PRODUCT_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// Part of the order of summation: changing it changes the logits' last bits.
constexpr size_t kSegmentColumns = 512;
constexpr size_t kSegmentGroups = kSegmentColumns / kGroupColumns;

// A tile's sums fill the registers.
constexpr size_t kTileOutputs = 4;
constexpr size_t kTileRows = kHas32Registers ? 6 : 3;
// Up to this many rows leave enough registers to decode in.
constexpr size_t kMaxDirectRows = kHas32Registers ? 4 : 2;

constexpr size_t kCacheLineBytes = 64;

// The packed order is [segment][tile of rows][vector][row][lane], which is the order in which it is read.
template <typename Decoder>
void pack_for(Rows input, float* HWY_RESTRICT packed) {
  const size_t groups = divide_up(input.width, kGroupColumns);
  for (size_t first_group = 0; first_group < groups; first_group += kSegmentGroups) {
    const size_t end_group = std::min(groups, first_group + kSegmentGroups);
    for (size_t first_row = 0; first_row < input.count; first_row += kTileRows) {
      const size_t tile_rows = std::min(kTileRows, input.count - first_row);
      for (size_t group = first_group; group < end_group; ++group, packed += tile_rows * kGroupColumns) {
        const size_t columns = std::min(kGroupColumns, input.width - group * kGroupColumns);
        for (size_t row = 0; row < tile_rows; ++row) {
          const float* values = input.row(first_row + row) + group * kGroupColumns;
          MILLRACE_UNROLL
          for (size_t position = 0; position < kGroupColumns; ++position) {
            const size_t column = Decoder::column_at(position);
            packed[(position / kLanes * tile_rows + row) * kLanes + position % kLanes] =
                column < columns ? values[column] : 0;
          }
        }
      }
    }
  }
}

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

// Rows of `totals` are kMaxPanelOutputs apart.
template <size_t kRows>
struct TileSums {
  Vector sums[kRows][kTileOutputs];

  HWY_INLINE void clear() {
    MILLRACE_UNROLL
    for (size_t index = 0; index < kRows * kTileOutputs; ++index)
      sums[index / kTileOutputs][index % kTileOutputs] = hn::Zero(Wide());
  }
  HWY_INLINE void add_to(float* totals) const {
    MILLRACE_UNROLL
    for (size_t row = 0; row < kRows; ++row) add_lane_sums(sums[row], totals + row * kMaxPanelOutputs);
  }
};

// The weight rows of one tile. Past the matrix's end its last row repeats, and those sums are dropped.
struct TileWeights {
  const std::byte* values[kTileOutputs];
  const std::byte* scales[kTileOutputs];

  HWY_INLINE TileWeights(const Matrix& weights, size_t first_output) {
    MILLRACE_UNROLL
    for (size_t output = 0; output < kTileOutputs; ++output) {
      const Matrix row = weights.row_range(std::min(first_output + output, weights.rows - 1), 1);
      values[output] = row.values;
      scales[output] = row.scales;
    }
  }

  template <typename Decoder>
  HWY_INLINE void decode(size_t output, size_t group, Vector* decoded) const {
    constexpr bool kScaled = std::is_same_v<Decoder, Mxfp4Decoder>;
    Decoder::decode(values[output] + group * Decoder::kGroupBytes, kScaled ? scales[output] + group : nullptr, decoded);
  }
};

// Takes a number, since the address may lie past the weights' end.
HWY_INLINE void prefetch(const std::byte* base, size_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

template <typename Decoder, size_t kRows>
HWY_NOINLINE void multiply_from_registers(const Matrix& weights, const float* packed, float* totals) {
  const size_t groups = weights.columns / kGroupColumns;
  const size_t tile_bytes = kTileOutputs * weights.row_bytes();
  const size_t tile_scale_bytes = kTileOutputs * weights.row_scale_bytes();
  for (size_t first_output = 0; first_output < weights.rows; first_output += kTileOutputs) {
    const TileWeights tile(weights, first_output);
    for (size_t first_group = 0; first_group < groups; first_group += kSegmentGroups) {
      TileSums<kRows> sums;
      sums.clear();
      if constexpr (std::is_same_v<Decoder, Mxfp4Decoder>) {
        prefetch(tile.scales[0], tile_scale_bytes + first_group * kTileOutputs);
      }
      const size_t end_group = std::min(groups, first_group + kSegmentGroups);
      for (size_t group = first_group; group < end_group; ++group) {
        // An expert's rows are too short for the hardware's prefetcher, so fetch the next tile as one stream.
        if constexpr (std::is_same_v<Decoder, Mxfp4Decoder>)
          prefetch(tile.values[0], tile_bytes + group * kCacheLineBytes);
        const float* inputs = packed + group * kRows * kGroupColumns;
        MILLRACE_UNROLL
        for (size_t output = 0; output < kTileOutputs; ++output) {
          Vector decoded[kGroupVectors];
          tile.decode<Decoder>(output, group, decoded);
          MILLRACE_UNROLL
          for (size_t index = 0; index < kGroupVectors * kRows; ++index) {
            Vector& sum = sums.sums[index % kRows][output];
            sum = hn::MulAdd(decoded[index / kRows], hn::Load(Wide(), inputs + index * kLanes), sum);
          }
        }
      }
      sums.add_to(totals + first_output);
    }
  }
}

// Fills `decoded` in the order [vector][output][lane].
template <typename Decoder>
HWY_INLINE void decode_group(const TileWeights& tile, size_t group, float* HWY_RESTRICT decoded) {
  MILLRACE_UNROLL
  for (size_t output = 0; output < kTileOutputs; ++output) {
    Vector vectors[kGroupVectors];
    tile.decode<Decoder>(output, group, vectors);
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors; ++index) {
      hn::Store(vectors[index], Wide(), decoded + (index * kTileOutputs + output) * kLanes);
    }
  }
}

template <typename Decoder>
HWY_NOINLINE void decode_tile(const Matrix& weights, size_t first_output, size_t first_group, size_t end_group,
                              float* HWY_RESTRICT decoded) {
  TileWeights tile(weights, first_output);
  const size_t whole_groups = std::min(end_group, weights.columns / kGroupColumns);
  for (size_t group = first_group; group < whole_groups; ++group, decoded += kTileOutputs * kGroupColumns) {
    decode_group<Decoder>(tile, group, decoded);
  }
  if (whole_groups == end_group) return;
  alignas(64) std::byte padded[kTileOutputs][Decoder::kGroupBytes] = {};
  for (size_t output = 0; output < kTileOutputs; ++output) {
    const size_t offset = whole_groups * Decoder::kGroupBytes;
    std::memcpy(padded[output], tile.values[output] + offset, weights.row_bytes() - offset);
    tile.values[output] = padded[output];
  }
  decode_group<Decoder>(tile, 0, decoded);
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
  sums.clear();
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
  sums.add_to(totals);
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
      decode_tile<Decoder>(weights, first_output, first_group, end_group, decoded);
      multiply_decoded(decoded, packed + first_group * kGroupColumns * rows, end_group - first_group, rows, coming,
                       totals + first_output);
    }
  }
}

template <typename Decoder, size_t kRows = 1>
void multiply_as(const Matrix& weights, const float* packed, size_t rows, float* totals) {
  if constexpr (kRows > kMaxDirectRows) {
    multiply_from_tiles<Decoder>(weights, packed, rows, totals);
  } else if (rows == kRows && weights.columns % kGroupColumns == 0) {
    multiply_from_registers<Decoder, kRows>(weights, packed, totals);
  } else {
    multiply_as<Decoder, kRows + 1>(weights, packed, rows, totals);
  }
}

inline void pack(WeightFormat format, Rows input, float* packed) {
  switch (format) {
    case WeightFormat::kF32:
      return pack_for<F32Decoder>(input, packed);
    case WeightFormat::kBf16:
      return pack_for<Bf16Decoder>(input, packed);
    case WeightFormat::kMxfp4:
      return pack_for<Mxfp4Decoder>(input, packed);
  }
}

inline void multiply(const Matrix& weights, const float* packed, Rows output) {
  // Summed apart from the output, whose rows lie a multiple of 4096 bytes apart and would fight over cache sets.
  alignas(64) float totals[kMaxBlockRows * kMaxPanelOutputs];
  std::fill_n(totals, output.count * kMaxPanelOutputs, 0.0F);
  switch (weights.format) {
    case WeightFormat::kF32:
      multiply_from_tiles<F32Decoder>(weights, packed, output.count, totals);
      break;
    case WeightFormat::kBf16:
      multiply_as<Bf16Decoder>(weights, packed, output.count, totals);
      break;
    case WeightFormat::kMxfp4:
      multiply_as<Mxfp4Decoder>(weights, packed, output.count, totals);
      break;
  }
  for (size_t row = 0; row < output.count; ++row)
    std::copy_n(totals + row * kMaxPanelOutputs, weights.rows, output.row(row));
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
