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

#include "compute/cpu/few_rows-inl.h"
#include "compute/cpu/many_rows-inl.h"
#include "compute/cpu/mxfp4_one_row-inl.h"
#include "compute/cpu/packed_one_row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// Whole groups whose order is evens and odds take two shuffles. The other threads wait while one row is packed.
template <typename Decoder>
HWY_INLINE bool pack_pairs([[maybe_unused]] const float* values, [[maybe_unused]] size_t vector_stride,
                           [[maybe_unused]] float* packed) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<Decoder, Bf16Decoder> ||
                (std::is_same_v<Decoder, Mxfp4Decoder> && HWY_TARGET == HWY_AVX3)) {
    const Wide d;
    for (size_t index = 0; index < kGroupVectors; index += 2) {
      const Vector first = hn::LoadU(d, values + index * kLanes);
      const Vector second = hn::LoadU(d, values + (index + 1) * kLanes);
      hn::Store(hn::ConcatEven(d, second, first), d, packed + index * vector_stride);
      hn::Store(hn::ConcatOdd(d, second, first), d, packed + (index + 1) * vector_stride);
    }
    return true;
  }
#endif
  return false;
}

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
          if (columns == kGroupColumns && pack_pairs<Decoder>(values, tile_rows * kLanes, packed + row * kLanes))
            continue;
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

template <typename Decoder>
void multiply_as(const Matrix& weights, const float* packed, size_t rows, float* totals) {
  if (std::is_same_v<Decoder, PackedDecoder> && rows == 1) {
    multiply_one_row_by_packed(weights, packed, totals);
  } else if (std::is_same_v<Decoder, Mxfp4Decoder> && HWY_TARGET == HWY_AVX3 && rows == 1 &&
             weights.columns % kSegmentColumns == 0) {
    multiply_one_row_by_mxfp4(weights, packed, totals);
  } else if (rows <= kMaxDirectRows<Decoder> && weights.columns % kGroupColumns == 0) {
    multiply_from_registers<Decoder>(weights, packed, rows, totals);
  } else {
    multiply_from_tiles<Decoder>(weights, packed, rows, totals);
  }
}

inline void apply_row_scales(const Matrix& weights, size_t rows, float* totals) {
  const auto* scales = reinterpret_cast<const float*>(weights.scales);
  for (size_t row = 0; row < rows; ++row, totals += kMaxPanelOutputs) {
    for_each_vector(weights.rows, [&](auto d, size_t index) HWY_ATTR {
      hn::StoreU(hn::Mul(hn::LoadU(d, totals + index), hn::LoadU(d, scales + index)), d, totals + index);
    });
  }
}

inline void pack(WeightFormat format, Rows input, float* packed) {
  switch (format) {
    case WeightFormat::kF32:
      return pack_for<F32Decoder>(input, packed);
    case WeightFormat::kInt8:
      return pack_for<Int8Decoder>(input, packed);
    case WeightFormat::kBf16:
    case WeightFormat::kPackedBf16:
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
    case WeightFormat::kPackedBf16:
      multiply_as<PackedDecoder>(weights, packed, output.count, totals);
      break;
    case WeightFormat::kInt8:
      multiply_as<Int8Decoder>(weights, packed, output.count, totals);
      apply_row_scales(weights, output.count, totals);
      break;
  }
  for (size_t row = 0; row < output.count; ++row)
    std::copy_n(totals + row * kMaxPanelOutputs, weights.rows, output.row(row));
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
