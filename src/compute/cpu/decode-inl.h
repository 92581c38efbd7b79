// Turns stored weights into float32 vectors, without rounding.
//
// Each lane of a vector belongs to one row of weights, and so to one output. No sum ever crosses lanes, which is why
// the vectors' width cannot change a result. Weights are stored row by row, so a decoder first transposes them: it
// loads 16 bytes of each lane's row, and shuffles until each lane has four words of its own row.
#if defined(MILLRACE_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MILLRACE_DECODE_INL_H
#undef MILLRACE_DECODE_INL_H
#else
#define MILLRACE_DECODE_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "compute/cpu/kernels.h"
#include "compute/cpu/vector-inl.h"
#include "compute/packed_bf16.h"

HWY_BEFORE_NAMESPACE();
namespace millrace::HWY_NAMESPACE {

static_assert(kGroupColumns == kMxfp4BlockColumns && kGroupColumns == kPackedGroupColumns);

constexpr size_t kCacheLineBytes = 64;
constexpr size_t kPieceBytes = 16;

// Takes a number, since the address may lie past the weights' end.
template <int kLocality = 3>
HWY_INLINE void prefetch(const std::byte* base, size_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, kLocality);
}

// The same place in each of kLanes rows.
struct LaneBytes {
  const std::byte* first;
  size_t stride;

  HWY_INLINE LaneBytes ahead(size_t offset_bytes) const { return {first + offset_bytes, stride}; }
};

// For the ends of a matrix, where a decoder's loads would pass its last row or column. The rest is zeros.
template <size_t kBytes>
struct PaddedLanes {
  alignas(64) std::byte rows[kLanes][kBytes] = {};

  PaddedLanes(LaneBytes from, size_t lanes, size_t size_bytes) {
    for (size_t lane = 0; lane < lanes; ++lane) std::memcpy(rows[lane], from.first + lane * from.stride, size_bytes);
  }
  LaneBytes bytes() const { return {rows[0], kBytes}; }
};

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE void load_piece(LaneBytes bytes, Words* words) {
  for (size_t index = 0; index < 4; ++index) std::memcpy(&words[index].raw, bytes.first + 4 * index, 4);
}

// Each byte of `indexes` is below 16.
HWY_INLINE Words look_up_bytes(const uint8_t* table, Words indexes) {
  uint32_t found = 0;
  for (size_t shift = 0; shift < 32; shift += 8) found |= uint32_t{table[indexes.raw >> shift & 15]} << shift;
  return hn::Set(WideWords(), found);
}

#else

// One piece of every fourth row.
template <typename D>
HWY_INLINE hn::Vec<D> load_blocks(D d, const std::byte* first, size_t stride) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(), reinterpret_cast<const uint8_t*>(first)));
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks(half, first + hn::MaxLanes(half) * stride, stride),
                       load_blocks(half, first, stride));
  }
}

// Each lane of words[i] gets word i of its row.
HWY_INLINE void load_piece(LaneBytes bytes, Words* words) {
  const WideWords d;
  const hn::Repartition<uint64_t, WideWords> pairs;
  Words rows[4];
  MILLRACE_UNROLL
  for (size_t row = 0; row < 4; ++row) rows[row] = load_blocks(d, bytes.first + row * bytes.stride, bytes.stride);
  const auto first_lower = hn::BitCast(pairs, hn::InterleaveLower(d, rows[0], rows[1]));
  const auto second_lower = hn::BitCast(pairs, hn::InterleaveLower(d, rows[2], rows[3]));
  const auto first_upper = hn::BitCast(pairs, hn::InterleaveUpper(d, rows[0], rows[1]));
  const auto second_upper = hn::BitCast(pairs, hn::InterleaveUpper(d, rows[2], rows[3]));
  words[0] = hn::BitCast(d, hn::InterleaveLower(pairs, first_lower, second_lower));
  words[1] = hn::BitCast(d, hn::InterleaveUpper(pairs, first_lower, second_lower));
  words[2] = hn::BitCast(d, hn::InterleaveLower(pairs, first_upper, second_upper));
  words[3] = hn::BitCast(d, hn::InterleaveUpper(pairs, first_upper, second_upper));
}

HWY_INLINE Words look_up_bytes(const uint8_t* table, Words indexes) {
  const hn::Repartition<uint8_t, Wide> bytes;
  return hn::BitCast(WideWords(), hn::TableLookupBytes(hn::LoadDup128(bytes, table), hn::BitCast(bytes, indexes)));
}

#endif

HWY_INLINE Words each(uint32_t word) { return hn::Set(WideWords(), word); }
// A word's two BF16 values.
HWY_INLINE Vector lower_bf16(Words pairs) { return hn::BitCast(Wide(), hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Vector upper_bf16(Words pairs) { return hn::BitCast(Wide(), hn::And(pairs, each(0xffff0000))); }

// Four BF16 values from their low bytes and their high bytes.
HWY_INLINE void join_bytes(Words low, Words high, Vector* weights) {
#if HWY_TARGET == HWY_SCALAR
  const Words raised = hn::And(hn::ShiftLeft<8>(high), each(0xff00ff00));
  const Words lowered = hn::And(hn::ShiftRight<8>(low), each(0x00ff00ff));
#else
  const hn::Repartition<uint16_t, Wide> halves;
  const Words raised = hn::BitCast(WideWords(), hn::ShiftLeft<8>(hn::BitCast(halves, high)));
  const Words lowered = hn::BitCast(WideWords(), hn::ShiftRight<8>(hn::BitCast(halves, low)));
#endif
  const Words evens = hn::OrAnd(raised, low, each(0x00ff00ff));
  const Words odds = hn::OrAnd(lowered, high, each(0xff00ff00));
  weights[0] = lower_bf16(evens);
  weights[1] = lower_bf16(odds);
  weights[2] = upper_bf16(evens);
  weights[3] = upper_bf16(odds);
}

// A decoder follows up to kLanes rows through their groups of columns, once and in order. For each group, decode()
// calls visit(column, weights) for the columns in order, and scales() gives what that chain's sum is multiplied by.
struct PlainDecoder {
  void start(const Matrix& /*rows*/) {}
  HWY_INLINE Vector scales(size_t /*group*/) const { return hn::Set(Wide(), 1.0F); }
};

// For the formats whose words hold `kWordColumns` whole weights.
template <size_t kWordColumns>
struct WordDecoder : PlainDecoder {
  static constexpr size_t kGroupBytes = kGroupColumns / kWordColumns * 4;

  template <typename Visit>
  HWY_INLINE void decode(LaneBytes values, size_t /*group*/, Visit visit) const {
    MILLRACE_UNROLL
    for (size_t piece = 0; piece < kGroupBytes / kPieceBytes; ++piece) {
      Words words[4];
      load_piece(values.ahead(piece * kPieceBytes), words);
      MILLRACE_UNROLL
      for (size_t index = 0; index < 4 * kWordColumns; ++index)
        visit(piece * 4 * kWordColumns + index, weight_in(words[index / kWordColumns], index % kWordColumns));
    }
  }

  static HWY_INLINE Vector weight_in(Words words, size_t place) {
    if constexpr (kWordColumns == 1) return hn::BitCast(Wide(), words);
    if constexpr (kWordColumns == 2) return place == 0 ? lower_bf16(words) : upper_bf16(words);
    const Words at_top = hn::ShiftLeftSame(words, static_cast<int>(24 - 8 * place));
    return hn::ConvertTo(Wide(), hn::ShiftRight<24>(hn::BitCast(hn::RebindToSigned<Wide>(), at_top)));
  }
};

using F32Decoder = WordDecoder<1>;
using Bf16Decoder = WordDecoder<2>;
using Int8Decoder = WordDecoder<4>;  // Each row's scale is left for its finished sums.

class PackedDecoder : public PlainDecoder {
 public:
  static constexpr size_t kGroupBytes = kPackedGroupBytes;

  void start(const Matrix& rows) {
    const auto* entries = reinterpret_cast<const PackedRow*>(rows.scales);
    patches_ = reinterpret_cast<const PackedPatch*>(rows.patches);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const bool exists = lane < rows.rows;
      bases_[lane] = exists ? entries[lane].base() * 0x01010101 : 0;
      end_patches_[lane] = exists ? entries[lane + 1].first_patch() : 0;
      move_to(lane, exists ? entries[lane].first_patch() : 0);
    }
    find_next_patch();
  }

  template <typename Visit>
  HWY_INLINE void decode(LaneBytes values, size_t group, Visit visit) {
    Words high[8];
    load_piece(values.ahead(2 * kPieceBytes), high + 4);
    const Words bases = hn::Load(WideWords(), bases_);
    MILLRACE_UNROLL
    for (size_t word = 0; word < 4; ++word) {
      const Words codes = high[4 + word];
      const Words first_magnitudes = hn::Add(hn::And(codes, each(0x07070707)), bases);
      const Words second_magnitudes = hn::Add(hn::And(hn::ShiftRight<4>(codes), each(0x07070707)), bases);
      high[word] = hn::OrAnd(first_magnitudes, hn::ShiftLeft<4>(codes), each(0x80808080));
      high[4 + word] = hn::OrAnd(second_magnitudes, codes, each(0x80808080));
    }
    if (HWY_UNLIKELY(group == next_patched_group_)) {
      alignas(64) uint32_t stored[8][kLanes];
      MILLRACE_UNROLL
      for (size_t word = 0; word < 8; ++word) hn::Store(high[word], WideWords(), stored[word]);
      patch(stored);
      MILLRACE_UNROLL
      for (size_t word = 0; word < 8; ++word) high[word] = hn::Load(WideWords(), stored[word]);
    }
    Words low[8];
    load_piece(values, low);
    load_piece(values.ahead(kPieceBytes), low + 4);
    MILLRACE_UNROLL
    for (size_t first = 0; first < kGroupColumns; first += 4) {
      Vector weights[4];
      join_bytes(low[packed_place_of(first) / 4], high[packed_place_of(first) / 4], weights);
      MILLRACE_UNROLL
      for (size_t index = 0; index < 4; ++index) visit(first + index, weights[index]);
    }
  }

 private:
  static constexpr uint32_t kNoGroup = UINT32_MAX;

  HWY_INLINE void move_to(size_t lane, uint32_t patch) {
    next_patches_[lane] = patch;
    next_groups_[lane] = patch < end_patches_[lane] ? patches_[patch].column() / kGroupColumns : kNoGroup;
  }

  HWY_INLINE void find_next_patch() {
    next_patched_group_ = hn::GetLane(hn::MinOfLanes(WideWords(), hn::Load(WideWords(), next_groups_)));
  }

  HWY_INLINE void patch(uint32_t (&high)[8][kLanes]) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      for (; next_groups_[lane] == next_patched_group_; move_to(lane, next_patches_[lane] + 1)) {
        const PackedPatch found = patches_[next_patches_[lane]];
        const size_t place = packed_place_of(found.column() % kGroupColumns);
        reinterpret_cast<uint8_t*>(&high[place / 4][lane])[place % 4] = static_cast<uint8_t>(found.high_byte());
      }
    }
    find_next_patch();
  }

  alignas(64) uint32_t bases_[kLanes];  // In each byte.
  alignas(64) uint32_t next_groups_[kLanes];
  uint32_t next_patches_[kLanes];
  uint32_t end_patches_[kLanes];
  const PackedPatch* patches_;
  uint32_t next_patched_group_;
};

class Mxfp4Decoder {
 public:
  static constexpr size_t kGroupBytes = kGroupColumns / 2;

  void start(const Matrix& rows) {
    scales_ = {rows.scales, rows.row_scale_bytes()};
    lanes_ = rows.rows;
  }

  template <typename Visit>
  HWY_INLINE void decode(LaneBytes values, size_t /*group*/, Visit visit) const {
    decode_groups<1>(values, visit);
  }

  // Takes turns among consecutive groups, whose chains can then run side by side. Columns count from the first group's.
  template <size_t kGroups, typename Visit>
  static HWY_INLINE void decode_groups(LaneBytes values, Visit visit) {
    Words words[kGroups][4];
    MILLRACE_UNROLL
    for (size_t group = 0; group < kGroups; ++group) load_piece(values.ahead(group * kGroupBytes), words[group]);
    MILLRACE_UNROLL
    for (size_t turn = 0; turn < 4 * kGroups; ++turn) {
      const Words codes = words[turn % kGroups][turn / kGroups];
      const size_t first_column = turn % kGroups * kGroupColumns + turn / kGroups * 8;
#if HWY_TARGET == HWY_AVX3
      alignas(64) static constexpr float kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
      // The instruction reads only an index's low four bits, which Highway's lookup does not promise.
      MILLRACE_UNROLL
      for (int code = 0; code < 8; ++code) {
        const Words shifted = code == 0 ? codes : hn::ShiftRightSame(codes, 4 * code);
        visit(first_column + code, Vector{_mm512_permutexvar_ps(shifted.raw, hn::Load(Wide(), kValues).raw)});
      }
#else
      // Each code's value in BF16.
      alignas(16) static constexpr uint8_t kLow[] = {0, 0, 128, 192, 0, 64, 128, 192, 0, 0, 128, 192, 0, 64, 128, 192};
      alignas(16) static constexpr uint8_t kHigh[] = {0,   63,  63,  63,  64,  64,  64,  64,
                                                      128, 191, 191, 191, 192, 192, 192, 192};
      const Words even_codes = hn::And(codes, each(0x0f0f0f0f));
      const Words odd_codes = hn::And(hn::ShiftRight<4>(codes), each(0x0f0f0f0f));
      Vector weights[2][4];
      join_bytes(look_up_bytes(kLow, even_codes), look_up_bytes(kHigh, even_codes), weights[0]);
      join_bytes(look_up_bytes(kLow, odd_codes), look_up_bytes(kHigh, odd_codes), weights[1]);
      MILLRACE_UNROLL
      for (size_t code = 0; code < 8; ++code) visit(first_column + code, weights[code % 2][code / 2]);
#endif
    }
  }

  HWY_INLINE Vector scales(size_t group) {
    if (group % kPieceBytes == 0) load_scales(group);
    return hn::Load(Wide(), widened_[group % kPieceBytes]);
  }

 private:
  HWY_NOINLINE void load_scales(size_t first_group) {
    Words words[4];
    const size_t groups_left = scales_.stride - first_group;
    if (lanes_ == kLanes && groups_left >= kPieceBytes) {
      load_piece(scales_.ahead(first_group), words);
    } else {
      const PaddedLanes<kPieceBytes> padded(scales_.ahead(first_group), lanes_, std::min(groups_left, kPieceBytes));
      load_piece(padded.bytes(), words);
    }
    MILLRACE_UNROLL
    for (size_t index = 0; index < kPieceBytes; ++index) {
      const Words byte = hn::And(hn::ShiftRightSame(words[index / 4], static_cast<int>(index % 4 * 8)), each(255));
      const Words bits = hn::IfThenElse(hn::Eq(byte, each(255)), each(arithmetic::bits_of(NAN)),
                                        hn::Max(hn::ShiftLeft<23>(byte), each(0x00400000)));
      hn::Store(hn::BitCast(Wide(), bits), Wide(), widened_[index]);
    }
  }

  alignas(64) float widened_[kPieceBytes][kLanes];
  LaneBytes scales_;
  size_t lanes_;
};

}  // namespace millrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
