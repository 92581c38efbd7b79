// Products with few rows, which multiply each vector of weights as soon as it is decoded. Memory is their limit.
#if defined(MILLRACE_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_FEW_ROWS_INL_H
#undef MILLRACE_FEW_ROWS_INL_H
#else
#define MILLRACE_FEW_ROWS_INL_H
#endif

#include "compute/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

// The most rows that share one decoding. More would only multiply the code.
constexpr size_t kMaxRowsAtOnce = 4;

// Where to fetch the lanes' rows while the decoder is at `offset`. Past their ends, it goes on with the next rows.
HWY_INLINE size_t offset_ahead(LaneBytes values, size_t offset) {
  offset += 8 * kCacheLineBytes;
  return offset + (offset >= values.stride ? (kLanes - 1) * values.stride : 0);
}

// For kLanes rows of weights, in whole steps of `kGroups` groups. `packed` is within an input of `packed_rows` rows.
template <typename Decoder, size_t kRows, size_t kGroups>
HWY_NOINLINE void multiply_directly(const Matrix& weights, const float* packed, size_t packed_rows, Rows output) {
  constexpr size_t kStepColumns = kGroups * kGroupColumns;
  const Wide d;
  const LaneBytes values{weights.values, weights.row_bytes()};
  const Matrix next = weights.row_range(kLanes, 0);
  Decoder decoder;
  decoder.start(weights);
  Vector totals[kRows];
  MILLRACE_UNROLL
  for (Vector& total : totals) total = hn::Zero(d);

  for (size_t group = 0; group < weights.columns / kGroupColumns; group += kGroups) {
    if (std::is_same_v<Decoder, Mxfp4Decoder>) prefetch<2>(next.scales, group * kLanes);
    const float* inputs[kGroups];
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroups; ++index) inputs[index] = packed + packed_offset(packed_rows, group + index);
    Vector chains[kGroups][kRows];
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroups * kRows; ++index) chains[index / kRows][index % kRows] = hn::Zero(d);
    const size_t ahead = offset_ahead(values, group * Decoder::kGroupBytes);
    const auto visit = [&](size_t column, Vector decoded) HWY_ATTR {
      if (column % (kStepColumns / kLanes) == 0) {
        const size_t row_offset = column / (kStepColumns / kLanes) * values.stride;
        prefetch<2>(values.first, row_offset + ahead);
        // MXFP4 has so much work for each line that the processor itself does not look as far as the next.
        if (kGroups > 1) prefetch(values.first, row_offset + group * Decoder::kGroupBytes + 2 * kCacheLineBytes);
      }
      const float* input = inputs[column / kGroupColumns] + column % kGroupColumns;
      Vector* own = chains[column / kGroupColumns];
      MILLRACE_UNROLL
      for (size_t row = 0; row < kRows; ++row)
        own[row] = fused(decoded, hn::Set(d, input[row * kSlabColumns]), own[row]);
    };
    if constexpr (kGroups == 1) {
      decoder.decode(values.ahead(group * Decoder::kGroupBytes), group, visit);
    } else {
      Decoder::template decode_groups<kGroups>(values.ahead(group * Decoder::kGroupBytes), visit);
    }
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroups; ++index) {
      const Vector scales = decoder.scales(group + index);
      MILLRACE_UNROLL
      for (size_t row = 0; row < kRows; ++row) totals[row] = fused(chains[index][row], scales, totals[row]);
    }
  }
  MILLRACE_UNROLL
  for (size_t row = 0; row < kRows; ++row) hn::StoreU(totals[row], d, output.row(row));
}

template <typename Decoder, size_t kRows = kMaxRowsAtOnce>
void multiply_some_rows(const Matrix& weights, const float* packed, size_t packed_rows, Rows output) {
  if constexpr (kRows > 1) {
    if (output.count < kRows) return multiply_some_rows<Decoder, kRows - 1>(weights, packed, packed_rows, output);
  }
  // The latency of one or two chains would hold MXFP4 to a fraction of what memory gives.
  constexpr size_t kGroups =
      std::is_same_v<Decoder, Mxfp4Decoder> && kRows <= 2 ? (kHas32Registers ? 4 : 2) / kRows : 1;
  if (weights.columns % (kGroups * kGroupColumns) == 0)
    return multiply_directly<Decoder, kRows, kGroups>(weights, packed, packed_rows, output);
  multiply_directly<Decoder, kRows, 1>(weights, packed, packed_rows, output);
}

// Does whole vectors of outputs, and returns how many outputs that was.
template <typename Decoder>
size_t multiply_few_rows(const Matrix& weights, const float* packed, Rows output) {
  if (output.count > kMaxDirectRows || weights.columns % kGroupColumns != 0) return 0;
  const size_t rows_at_once = divide_up(output.count, divide_up(output.count, kMaxRowsAtOnce));
  size_t first = 0;
  for (; first + kLanes <= weights.rows; first += kLanes) {
    for (size_t row = 0; row < output.count; row += rows_at_once) {
      multiply_some_rows<Decoder>(weights.row_range(first, kLanes), packed + row * kSlabColumns, output.count,
                                  output.rows(row, std::min(rows_at_once, output.count - row)).columns(first, kLanes));
    }
  }
  return first;
}

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
