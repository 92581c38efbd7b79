// Turns stored weights into float32 vectors, a group of 32 columns at a time and without rounding.
//
// A decoder yields a group's columns in whatever order is cheapest. column_at() states that order, and inputs are
// packed to match, so the inner loops never shuffle them.
#if defined(MILLRACE_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_DECODE_INL_H
#undef MILLRACE_DECODE_INL_H
#else
#define MILLRACE_DECODE_INL_H
#endif

#include "compute/cpu/kernels.h"
#include "compute/cpu/mxfp4_tables.h"
#include "compute/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

constexpr size_t kGroupVectors = kGroupColumns / kLanes;
static_assert(kGroupColumns == kMxfp4BlockColumns);

// Widens BF16 values: the even ones into one vector, the odd ones into the next.
HWY_INLINE void widen_pairs(hn::Vec<hn::RebindToUnsigned<Wide>> pairs, Vector* weights) {
  const hn::RebindToUnsigned<Wide> words;
  weights[0] = hn::BitCast(Wide(), hn::ShiftLeft<16>(pairs));
  weights[1] = hn::BitCast(Wide(), hn::And(pairs, hn::Set(words, 0xffff0000U)));
}

// The order of evens and odds, over `lanes` pairs at a time.
constexpr size_t paired_column_at(size_t position, size_t lanes) {
  return position / (2 * lanes) * 2 * lanes + position % lanes * 2 + position / lanes % 2;
}

struct F32Decoder {
  static constexpr size_t kGroupBytes = kGroupColumns * 4;

  static constexpr size_t column_at(size_t position) { return position; }

  static HWY_INLINE void decode(const std::byte* values, const std::byte* /*scale*/, Vector* weights) {
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors; ++index) {
      weights[index] = hn::LoadU(Wide(), reinterpret_cast<const float*>(values) + index * kLanes);
    }
  }
};

struct Bf16Decoder {
  static constexpr size_t kGroupBytes = kGroupColumns * 2;

  static constexpr size_t column_at(size_t position) { return paired_column_at(position, kLanes); }

  static HWY_INLINE void decode(const std::byte* values, const std::byte* /*scale*/, Vector* weights) {
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors; index += 2) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(values) + index / 2 * kLanes;
      widen_pairs(hn::LoadU(hn::RebindToUnsigned<Wide>(), pairs), weights + index);
    }
  }
};

// The row's scale is left for its finished sums.
struct Int8Decoder {
  static constexpr size_t kGroupBytes = kGroupColumns;

  static constexpr size_t column_at(size_t position) { return position; }

  static HWY_INLINE void decode(const std::byte* values, const std::byte* /*scale*/, Vector* weights) {
    MILLRACE_UNROLL
    for (size_t index = 0; index < kGroupVectors; ++index) {
      const auto bytes =
          hn::LoadU(hn::Rebind<int8_t, Wide>(), reinterpret_cast<const int8_t*>(values) + index * kLanes);
      weights[index] = hn::ConvertTo(Wide(), hn::PromoteTo(hn::RebindToSigned<Wide>(), bytes));
    }
  }
};

struct Mxfp4Decoder {
  static constexpr size_t kGroupBytes = kGroupColumns / 2;

#if HWY_TARGET == HWY_AVX3

  static constexpr size_t column_at(size_t position) { return paired_column_at(position, kLanes); }

  // One vector holds a scale's whole table.
  static HWY_INLINE void decode(const std::byte* values, const std::byte* scale, Vector* weights) {
    const Wide d;
    const hn::RebindToSigned<Wide> words;
    const Vector table = hn::Load(d, kMxfp4Tables.weights[std::to_integer<size_t>(*scale)].data());
    const auto codes =
        hn::PromoteTo(words, hn::LoadU(hn::Rebind<uint8_t, Wide>(), reinterpret_cast<const uint8_t*>(values)));
    // The instruction reads only an index's low four bits, which Highway's lookup does not promise.
    weights[0] = Vector{_mm512_permutexvar_ps(codes.raw, table.raw)};
    weights[1] = Vector{_mm512_permutexvar_ps(hn::ShiftRight<4>(codes).raw, table.raw)};
  }

#elif HWY_TARGET == HWY_SCALAR

  static constexpr size_t column_at(size_t position) { return position; }

  static HWY_INLINE void decode(const std::byte* values, const std::byte* scale, Vector* weights) {
    const auto& table = kMxfp4Tables.weights[std::to_integer<size_t>(*scale)];
    for (size_t column = 0; column < kGroupColumns; ++column) {
      weights[column] = hn::Set(Wide(), table[std::to_integer<size_t>(values[column / 2]) >> (column % 2 * 4) & 15]);
    }
  }

#else

  // Four vectors cover the group's 16 bytes. With 8 lanes, their halves hold the low and the high nibbles; with 4, the
  // high nibbles follow in four more vectors.
  static constexpr size_t column_at(size_t position) {
    const size_t vector = position / kLanes;
    const size_t nibble = kLanes == 8 ? position % kLanes / 4 : vector / 4;
    return 2 * paired_column_at(vector % 4 * 4 + position % 4, 4) + nibble;
  }

  static HWY_INLINE void decode(const std::byte* values, const std::byte* scale, Vector* weights) {
    const hn::Repartition<uint8_t, Wide> bytes;
    const hn::RebindToUnsigned<Wide> words;
    const Mxfp4Tables::Bytes& table = kMxfp4Tables.bytes[std::to_integer<size_t>(*scale)];
    const auto low_table = hn::Load(bytes, table.low.data());
    const auto high_table = hn::Load(bytes, table.high.data());
    const auto packed = hn::BitCast(words, hn::LoadDup128(bytes, reinterpret_cast<const uint8_t*>(values)));
    MILLRACE_UNROLL
    for (size_t first = 0; first < kGroupVectors; first += 4) {
#if HWY_TARGET == HWY_AVX2
      alignas(32) static constexpr uint32_t kShifts[kLanes] = {0, 0, 0, 0, 4, 4, 4, 4};
      const auto shifted = hn::Shr(packed, hn::Load(words, kShifts));
#else
      const auto shifted = first == 0 ? packed : hn::ShiftRight<4>(packed);
#endif
      const auto codes = hn::And(hn::BitCast(bytes, shifted), hn::Set(bytes, 15));
      const auto low = hn::TableLookupBytes(low_table, codes);
      const auto high = hn::TableLookupBytes(high_table, codes);
      widen_pairs(hn::BitCast(words, hn::InterleaveLower(bytes, low, high)), weights + first);
      widen_pairs(hn::BitCast(words, hn::InterleaveUpper(bytes, low, high)), weights + first + 2);
    }
  }

#endif
};

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
