// Turns packed BF16 into the very vectors that Bf16Decoder makes of the original, so that their products agree.
#if defined(MILLRACE_PACKED_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_PACKED_DECODE_INL_H
#undef MILLRACE_PACKED_DECODE_INL_H
#else
#define MILLRACE_PACKED_DECODE_INL_H
#endif

#include "compute/cpu/decode-inl.h"
#include "compute/cpu/packed_row.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

static_assert(kGroupColumns == kPackedGroupColumns);

struct PackedDecoder {
  static constexpr size_t kGroupBytes = kPackedGroupBytes;

  static constexpr size_t column_at(size_t position) { return Bf16Decoder::column_at(position); }

#if HWY_TARGET == HWY_SCALAR

  using Table = const uint8_t*;

  static HWY_INLINE Table table_of(const PackedRowCursor& row) { return row.high_bytes(); }

  template <bool kMayPatch>
  static HWY_INLINE void decode(const std::byte* values, Table table, size_t group, PackedRowCursor& row,
                                Vector* weights) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(values);
    uint8_t high[kGroupColumns];
    for (size_t place = 0; place < kGroupColumns; ++place)
      high[place] = table[bytes[kGroupColumns + place % 16] >> (place / 16 * 4) & 15];
    while (kMayPatch && row.patches(group)) {
      const PackedPatch patch = row.take_patch();
      high[packed_place_of(patch.column() % kGroupColumns)] = static_cast<uint8_t>(patch.high_byte());
    }
    for (size_t column = 0; column < kGroupColumns; ++column) {
      const size_t place = packed_place_of(column);
      const uint32_t bits = uint32_t{high[place]} << 24 | uint32_t{bytes[place]} << 16;
      weights[column] = hn::BitCast(Wide(), hn::Set(hn::RebindToUnsigned<Wide>(), bits));
    }
  }

#else

  // A group's places fill one such vector, or two of 128 bits.
  using Places = hn::CappedTag<uint8_t, kGroupColumns>;
  static constexpr size_t kPlaces = hn::MaxLanes(Places());
  static constexpr size_t kParts = kGroupColumns / kPlaces;
  using Table = hn::Vec<Places>;

  static HWY_INLINE Table table_of(const PackedRowCursor& row) { return hn::LoadDup128(Places(), row.high_bytes()); }

  template <bool kMayPatch>
  static HWY_INLINE void decode(const std::byte* values, Table table, size_t group, PackedRowCursor& row,
                                Vector* weights) {
    const Places d;
    const auto* bytes = reinterpret_cast<const uint8_t*>(values);
    hn::Vec<Places> high[kParts];
    MILLRACE_UNROLL
    for (size_t part = 0; part < kParts; ++part)
      high[part] = hn::TableLookupBytes(table, load_codes(bytes + kGroupColumns, part));
    while (kMayPatch && HWY_UNLIKELY(row.patches(group))) apply(row.take_patch(), high);
    MILLRACE_UNROLL
    for (size_t part = 0; part < kParts; ++part)
      widen(in_register(hn::LoadU(d, bytes + part * kPlaces)), high[part], weights + 2 * part);
  }

 private:
  static HWY_INLINE hn::Vec<Places> load_codes(const uint8_t* nibbles, [[maybe_unused]] size_t part) {
    const Places d;
    const auto both = hn::LoadDup128(d, nibbles);
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    const hn::Repartition<uint32_t, Places> words;
    alignas(32) static constexpr uint32_t kShifts[] = {0, 0, 0, 0, 4, 4, 4, 4};
    return hn::And(hn::BitCast(d, hn::Shr(hn::BitCast(words, both), hn::Load(words, kShifts))), hn::Set(d, 15));
#else
    return part == 0 ? hn::And(both, hn::Set(d, 15)) : hn::ShiftRight<4>(both);
#endif
  }

  static HWY_INLINE void apply(PackedPatch patch, hn::Vec<Places>* high) {
    const Places d;
    const auto column = hn::Set(d, static_cast<uint8_t>(patch.column() % kGroupColumns));
    MILLRACE_UNROLL
    for (size_t part = 0; part < kParts; ++part) {
      high[part] = hn::IfThenElse(hn::Eq(hn::LoadU(d, kColumnOfPlace.data() + part * kPlaces), column),
                                  hn::Set(d, static_cast<uint8_t>(patch.high_byte())), high[part]);
    }
  }

  // The lower halves of the 128-bit blocks hold columns of the group's first half.
  static HWY_INLINE void widen(hn::Vec<Places> low, hn::Vec<Places> high, Vector* weights) {
    const hn::RebindToUnsigned<Wide> words;
    const auto first = hn::InterleaveLower(Places(), low, high);
    const auto second = hn::InterleaveUpper(Places(), low, high);
#if HWY_TARGET == HWY_AVX3
    widen_pairs(hn::BitCast(words, hn::Combine(hn::Twice<Places>(), second, first)), weights);
#else
    widen_pairs(hn::BitCast(words, first), weights);
    widen_pairs(hn::BitCast(words, second), weights + kGroupVectors / 2);
#endif
  }

#endif
};

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
