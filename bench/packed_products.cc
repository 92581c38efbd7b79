#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "base/error.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/int8_rows.h"
#include "compute/packed_bf16.h"
#include "targets.h"

namespace millrace {
namespace {

constexpr size_t kOutputs = 12288;
constexpr size_t kColumns = 7168;
// Even in int8, together too large for any cache.
constexpr size_t kCopies = 6;

// A normal distribution, whose tail towards zero gives about as many patches as trained weights have.
std::vector<uint16_t> normal_weights() {
  Random random(1);
  std::vector<uint16_t> weights(kOutputs * kColumns);
  for (size_t index = 0; index < weights.size(); index += 2) {
    const float radius = 0.02F * std::sqrt(-2 * std::log(static_cast<float>(1 - random.uniform())));
    const auto angle = static_cast<float>(2 * std::numbers::pi * random.uniform());
    weights[index] = truncate_to_bf16(radius * std::cos(angle));
    weights[index + 1] = truncate_to_bf16(radius * std::sin(angle));
  }
  return weights;
}

std::vector<std::byte> int8_bytes(const Matrix& bf16) {
  const Matrix shape{WeightFormat::kInt8, bf16.rows, bf16.columns};
  std::vector<std::byte> bytes(shape.patches_offset());
  round_to_int8(bf16, std::span(bytes).first(bf16.rows * bf16.columns),
                {reinterpret_cast<float*>(&bytes[shape.scales_offset()]), bf16.rows});
  return bytes;
}

// Copies of one matrix in one format.
class Contender {
 public:
  Contender(WeightFormat format, std::span<const std::byte> bytes) : format_(format) {
    for (size_t copy = 0; copy < kCopies; ++copy)
      std::copy(bytes.begin(), bytes.end(), copies_.emplace_back(bytes.size()).data());
  }

  double size_bytes() const { return static_cast<double>(copies_.front().size_bytes()); }

  double time_product(Backend& backend, size_t turn, Rows input, Rows output) const {
    const Stopwatch time;
    backend.multiply(Matrix::over(format_, kOutputs, kColumns, copies_[turn % kCopies].data()), input, output);
    return time.seconds();
  }

 private:
  WeightFormat format_;
  std::vector<HostMemory> copies_;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

// The formats take turns product by product, and each turn gives a ratio, so that a drifting machine cancels out.
void report_packed_targets(size_t threads) {
  const std::vector<uint16_t> weights = normal_weights();
  const Matrix matrix{WeightFormat::kBf16, kOutputs, kColumns, std::as_bytes(std::span(weights)).data()};
  const std::vector<std::byte> packed_bytes = pack_bf16(matrix).value();
  const Contender bf16(WeightFormat::kBf16, std::as_bytes(std::span(weights)));
  const Contender packed(WeightFormat::kPackedBf16, packed_bytes);
  const Contender int8(WeightFormat::kInt8, int8_bytes(matrix));
  CpuBackend backend(threads);
  const size_t patch_bytes =
      packed_bytes.size() - Matrix{WeightFormat::kPackedBf16, kOutputs, kColumns}.patches_offset();
  fmt::print("Packed products on {}; {} x {} normal weights, {:.3f}% of them patches; medians of alternating turns\n",
             backend.description(), kOutputs, kColumns, 100 * ratio(patch_bytes / sizeof(PackedPatch), weights.size()));

  struct Case {
    size_t rows;
    size_t turns;
    double least_of_bf16;  // 0 is no target.
  };
  for (const auto& [rows, turns, least_of_bf16] :
       {Case{1, 301, 1.2}, {2, 61, 0}, {4, 61, 0}, {8, 61, 0}, {64, 31, 0.95}}) {
    const HostMemory memory(rows * (kColumns + 2 * kOutputs) * sizeof(float));
    const Rows input = Rows::dense(memory.data(), rows, kColumns);
    const Rows expected = Rows::dense(input.row(rows), rows, kOutputs);
    const Rows output = Rows::dense(expected.row(rows), rows, kOutputs);
    Random random(2);
    std::generate_n(input.data, rows * kColumns, [&] { return static_cast<float>(2 * random.uniform() - 1); });

    std::vector<double> bf16_seconds;
    std::vector<double> packed_speedups;
    std::vector<double> int8_speedups;
    for (size_t turn = 0; turn < turns; ++turn) {
      bf16_seconds.push_back(bf16.time_product(backend, turn, input, expected));
      packed_speedups.push_back(bf16_seconds.back() / packed.time_product(backend, turn, input, output));
      require(std::memcmp(output.data, expected.data, rows * kOutputs * sizeof(float)) == 0,
              "the packed product has the bits of BF16");
      int8_speedups.push_back(bf16_seconds.back() / int8.time_product(backend, turn, input, output));
    }
    const double seconds = median(bf16_seconds);
    fmt::print("  {} row{}: BF16 {:.1f} GB/s, {:.0f} GFLOP/s; packed {:.2f}x as fast; int8 {:.2f}x\n", rows,
               rows == 1 ? "" : "s", bf16.size_bytes() / seconds / 1e9, ratio(2 * rows * weights.size(), seconds) / 1e9,
               median(packed_speedups), median(int8_speedups));
    if (least_of_bf16 > 0) report_ratio("BF16's speed", median(packed_speedups), least_of_bf16);
  }
}

}  // namespace millrace
