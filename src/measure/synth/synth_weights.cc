#include "measure/synth/synth.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/random.h"

namespace millrace {
namespace {

struct Bell {
  float mean = 0;
  float deviation = 0;
};

// FNV-1a, since std::hash differs between standard libraries.
uint64_t hash_name(std::string_view name) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char character : name) hash = (hash ^ static_cast<uint8_t>(character)) * 0x100000001b3;
  return hash;
}

Bell bell_of(const TensorSpec& tensor) {
  const float keeps_size = 1 / std::sqrt(static_cast<float>(tensor.shape.back()));
  switch (tensor.role) {
    // An embedding as large as a block's sum, and soft mixing, keep rounding errors from growing with depth.
    case TensorRole::kEmbedding:
      return {0, 4};
    case TensorRole::kMixQuery:
      return {0, keeps_size / 2};
    case TensorRole::kNorm:
      return {1, 0.1F};
    case TensorRole::kRouterBias:
      // The best scores lie close together, so even this much changes some choices.
      return {0, 0.005F};
    case TensorRole::kDecayRate:
      return {0, 0.3F};
    case TensorRole::kDecayBias:
      // A channel then remembers anything from one position to hundreds.
      return {-4, 1.5F};
    default:
      return {0, keeps_size};
  }
}

// A sum of four uniform numbers: cheap, bounded, and free of library functions whose last bit varies.
template <typename Element, typename Encode>
void fill_bell(Random random, Bell bell, std::span<std::byte> bytes, Encode encode) {
  constexpr int32_t kSumMean = 2 * 65535;
  constexpr float kSumDeviation = 37837.2F;  // 65536 / sqrt(3)
  const float step = bell.deviation / kSumDeviation;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Element)) {
    const uint64_t bits = random.next();
    const uint64_t pairs = (bits & 0x0000ffff0000ffff) + (bits >> 16 & 0x0000ffff0000ffff);
    const auto sum = static_cast<int32_t>((pairs & 0xffffffff) + (pairs >> 32));
    const Element element = encode(bell.mean + step * static_cast<float>(sum - kSumMean));
    std::memcpy(&bytes[at], &element, sizeof element);
  }
}

uint16_t round_to_bf16(float value) { return static_cast<uint16_t>((std::bit_cast<uint32_t>(value) + 0x8000) >> 16); }

void fill_codes(Random random, std::span<std::byte> bytes) {
  // A row of codes is a multiple of 16 bytes.
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t bits = random.next();
    std::memcpy(&bytes[at], &bits, sizeof bits);
  }
}

// Three neighbouring scales, in the ratio 1:2:1, that bring the weights' deviation nearest to 1 / sqrt(columns).
void fill_scales(Random random, size_t columns, std::span<std::byte> bytes) {
  constexpr double kDeviationAtScaleOne = 2.926 * 1.25;  // Of uniform codes, and of the three scales.
  constexpr int kScaleOne = 127;
  const int middle = kScaleOne + std::ilogb(std::sqrt(2.0 / static_cast<double>(columns)) / kDeviationAtScaleOne);
  for (std::byte& scale : bytes) {
    const uint64_t bits = random.next();
    scale = static_cast<std::byte>(middle - 1 + (bits & 1) + (bits >> 1 & 1));
  }
}

}  // namespace

void generate_weights(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor, uint64_t offset,
                      std::span<std::byte> bytes) {
  const Random random(Random(seed, hash_name(tensor.name)).next(), offset);
  if (tensor.role == TensorRole::kExpertCodes) {
    fill_codes(random, bytes);
  } else if (tensor.role == TensorRole::kExpertScales) {
    fill_scales(random, tensor.shape.back() * kColumnsPerScale, bytes);
  } else if (tensor.type == TensorType::kBf16) {
    fill_bell<uint16_t>(random, bell_of(tensor), bytes, [](float value) { return round_to_bf16(value); });
  } else {
    fill_bell<float>(random, bell_of(tensor), bytes, [](float value) { return value; });
  }
  if (tensor.role == TensorRole::kDecayRate) {
    static_assert(kMaxHeads * sizeof(float) <= kSynthPieceBytes, "A_log is one piece");
    const std::span padding = bytes.subspan(config.kda.heads * sizeof(float));
    std::fill(padding.begin(), padding.end(), std::byte{0});
  }
}

}  // namespace millrace
