// How small the trunk's lossless code makes the BF16 matrices of a file, beside two codes that Millrace does not use.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/system.h"
#include "base/units.h"
#include "benchmarks.h"
#include "install/packing/pack_trunk.h"
#include "storage/checkpoint/safetensors.h"

namespace millrace {
namespace {

using ExponentCounts = std::array<uint64_t, 256>;

struct Sizes {
  size_t matrices = 0;
  size_t matrices_left_as_shipped = 0;
  uint64_t weights = 0;
  uint64_t packed_bytes = 0;
  uint64_t patches = 0;
  uint64_t three_bit_bytes = 0;
  uint64_t three_bit_patches = 0;
  double entropy_bits = 0;
};

void add_pack(const Matrix& bf16, ThreadPool& pool, Sizes& sizes) {
  uint64_t size_bytes = 0;
  MatrixConverter converter(MatrixForm::kPacked, bf16.rows, bf16.columns, pool,
                            [&](std::span<const std::byte> bytes) { size_bytes += bytes.size(); });
  converter.add({bf16.values, bf16.rows * bf16.row_bytes()});
  if (converter.finish()) {
    const Matrix shape{WeightFormat::kPackedBf16, bf16.rows, bf16.columns};
    sizes.patches += (size_bytes - shape.patches_offset()) / sizeof(PackedPatch);
    sizes.packed_bytes += size_bytes;
  } else {
    ++sizes.matrices_left_as_shipped;
    sizes.packed_bytes += bf16.rows * bf16.row_bytes();
  }
}

// The best that 11 bits can do: sign and mantissa in a byte, and each row's best window of eight exponents.
void add_alternatives(std::span<const uint16_t> weights, size_t columns, Sizes& sizes) {
  constexpr ptrdiff_t kWindow = 8;
  ExponentCounts all{};
  uint64_t patches = 0;
  for (size_t first = 0; first < weights.size(); first += columns) {
    ExponentCounts row{};
    for (const uint16_t bits : weights.subspan(first, columns)) ++row[bits >> 7 & 255];
    uint64_t most = 0;
    for (auto* base = row.data(); base + kWindow <= row.data() + row.size(); ++base)
      most = std::max(most, std::accumulate(base, base + kWindow, uint64_t{0}));
    patches += columns - most;
    std::transform(all.begin(), all.end(), row.begin(), all.begin(), std::plus());
  }
  sizes.three_bit_patches += patches;
  sizes.three_bit_bytes +=
      weights.size() * 11 / 8 + weights.size() / columns * sizeof(PackedRow) + patches * sizeof(PackedPatch);
  for (const uint64_t count : all) {
    if (count > 0) sizes.entropy_bits += static_cast<double>(count) * (8 - std::log2(ratio(count, weights.size())));
  }
}

}  // namespace

void report_packed_sizes(const std::filesystem::path& safetensors) {
  const SafetensorsFile file(safetensors);
  ThreadPool pool(usable_cores());
  Sizes sizes;
  for (const StoredTensor& tensor : file.tensors()) {
    if (tensor.dtype != "BF16" || tensor.shape.size() != 2 || tensor.size_bytes == 0) continue;
    const std::vector<uint16_t> weights = file.read<uint16_t>(tensor.name);
    ++sizes.matrices;
    sizes.weights += weights.size();
    add_pack({WeightFormat::kBf16, tensor.shape[0], tensor.shape[1], std::as_bytes(std::span(weights)).data()}, pool,
             sizes);
    add_alternatives(weights, tensor.shape[1], sizes);
  }
  if (sizes.matrices == 0) fail("{} has no BF16 matrix; give a file that has", quote_path(safetensors));

  fmt::print("The {} BF16 matrices of {}, {}\n", sizes.matrices, quote_path(safetensors),
             format_bytes(2 * sizes.weights));
  fmt::print("  packed: {:.2f}%; patches {:.3f}% of the weights; {} left as shipped\n",
             100 * ratio(sizes.packed_bytes, 2 * sizes.weights), 100 * ratio(sizes.patches, sizes.weights),
             sizes.matrices_left_as_shipped);
  fmt::print("  with a 3-bit code it would be {:.2f}%; patches {:.3f}% of the weights\n",
             100 * ratio(sizes.three_bit_bytes, 2 * sizes.weights),
             100 * ratio(sizes.three_bit_patches, sizes.weights));
  fmt::print("  with exponents at their entropy, which needs a variable width: {:.2f}%\n",
             100 * ratio(sizes.entropy_bits, 16 * sizes.weights));
}

}  // namespace millrace
