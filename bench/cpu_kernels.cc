// The CPU's products, beside this machine's ceilings and ggml, and in each of the trunk's formats.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "benchmarks.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/int8_rows.h"
#include "compute/packed_bf16.h"
#include "ggml_baseline.h"
#include "measure/floor.h"

namespace millrace {
namespace {

constexpr size_t kRounds = 5;
constexpr size_t kCycledBytes = kGiB;
constexpr size_t kMostGgmlRows = 64;
constexpr Matrix kTrunkShape{WeightFormat::kBf16, kTrunkOutputs, kHiddenWidth};
constexpr Matrix kExpertShape{WeightFormat::kMxfp4, kExpertInnerWidth, kExpertLatentWidth};

// A number of rows, and what its speed is compared with.
struct Case {
  size_t rows;
  bool against_memory = false;
  bool against_arithmetic = false;
  bool against_ggml = false;
};

void fill_randomly(Rows dense) {
  Random random(2);
  std::generate_n(dense.data, dense.count * dense.width, [&] { return static_cast<float>(2 * random.uniform() - 1); });
}

// Random matrices of one shape, together too large for any cache.
struct WeightSet {
  HostMemory memory;
  std::vector<Matrix> matrices;

  explicit WeightSet(Matrix shape) {
    const size_t value_bytes = shape.rows * shape.row_bytes();
    const size_t matrix_bytes = value_bytes + shape.rows * shape.row_scale_bytes();
    memory = HostMemory(round_up(kCycledBytes, matrix_bytes));
    Random random(1);
    // The masks keep the weights as small as trained ones: BF16 near 2^-7, and MXFP4 under four neighbouring scales.
    const bool is_bf16 = shape.format == WeightFormat::kBf16;
    for (size_t offset = 0; offset < memory.size_bytes(); offset += sizeof(uint64_t)) {
      uint64_t bits = random.next();
      if (is_bf16) bits = (bits & 0x81ff81ff81ff81ff) | 0x3a003a003a003a00;
      if (offset % matrix_bytes >= value_bytes) bits = (bits & 0x0303030303030303) | 0x7878787878787878;
      memory.as<uint64_t>()[offset / sizeof(uint64_t)] = bits;
    }
    for (size_t offset = 0; offset < memory.size_bytes(); offset += matrix_bytes) {
      matrices.push_back(
          {shape.format, shape.rows, shape.columns, memory.data() + offset, memory.data() + offset + value_bytes});
    }
  }
};

class KernelBench {
 public:
  KernelBench() : backend_(usable_cores()), pool_(usable_cores()), trial_memory_(make_trial_memory(pool_)) {
    fmt::print("Kernels on {}; random weights, the best of {} interleaved rounds\n", backend_.description(), kRounds);
  }

  void report(std::string_view name, Matrix shape, std::initializer_list<Case> cases) {
    const WeightSet weights(shape);
    const std::unique_ptr<Baseline> ggml = make_ggml_baseline(weights.matrices, pool_.size());
    for (const Case& test : cases) {
      fmt::print("  {} {} x {}, {}: ", name, shape.rows, shape.columns, rows_text(test.rows));
      report_case(weights, test.rows <= kMostGgmlRows ? ggml.get() : nullptr, test);
    }
  }

 private:
  void report_case(const WeightSet& weights, Baseline* ggml, const Case& test) {
    const Matrix& last = weights.matrices.back();
    const HostMemory memory(test.rows * (last.columns + last.rows) * sizeof(float));
    const Rows input = Rows::dense(memory.data(), test.rows, last.columns);
    const Rows output = Rows::dense(input.row(test.rows), test.rows, last.rows);
    fill_randomly(input);

    double seconds = INFINITY;
    double ggml_seconds = INFINITY;
    Ceilings ceilings;
    for (size_t round = 0; round < kRounds; ++round) {
      raise_to_trial(ceilings, pool_, trial_memory_);
      const Stopwatch time;
      for (const Matrix& matrix : weights.matrices) backend_.multiply(matrix, input, output);
      seconds = std::min(seconds, time.seconds());
      require(relative_error(last, input, output) < kMostRelativeError, "the timed product is right");
      if (ggml == nullptr) continue;
      ggml_seconds = std::min(ggml_seconds, ggml->run(input, output));
      require(relative_error(last, input, output) < 2e-2, "ggml computes the same product");
      // ggml's OpenMP threads spin for a while, which would slow the next trial.
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }

    const auto bytes = static_cast<double>(weights.memory.size_bytes());
    const auto operations = static_cast<double>(2 * test.rows * last.rows * last.columns * weights.matrices.size());
    const auto rates = [&](double time) {
      return fmt::format("{:.1f} GB/s, {:.0f} GFLOP/s", bytes / time / 1e9, operations / time / 1e9);
    };
    fmt::print("{} (ggml {}; ceilings {:.1f} GB/s, {:.0f} GFLOP/s)\n", rates(seconds),
               ggml != nullptr ? rates(ggml_seconds) : "not run", ceilings.memory_bytes_per_second / 1e9,
               ceilings.operations_per_second / 1e9);
    if (test.against_memory) print_ratio(bytes / seconds / ceilings.memory_bytes_per_second, "memory bandwidth");
    if (test.against_arithmetic) print_ratio(operations / seconds / ceilings.operations_per_second, "the FMA peak");
    if (test.against_ggml && ggml != nullptr) print_ratio(ggml_seconds / seconds, "ggml's speed");
  }

  CpuBackend backend_;
  ThreadPool pool_;
  HostMemory trial_memory_;
};

// A normal distribution, whose tail towards zero gives about as many patches as trained weights have.
std::vector<uint16_t> normal_weights() {
  Random random(1);
  std::vector<uint16_t> weights(kTrunkOutputs * kHiddenWidth);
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
class MatrixCopies {
 public:
  MatrixCopies(WeightFormat format, std::span<const std::byte> bytes) : format_(format) {
    for (size_t copy = 0; copy < kCopies; ++copy)
      std::copy(bytes.begin(), bytes.end(), copies_.emplace_back(bytes.size()).data());
  }

  double size_bytes() const { return static_cast<double>(copies_.front().size_bytes()); }

  double time_product(Backend& backend, size_t turn, Rows input, Rows output) const {
    const Stopwatch time;
    backend.multiply(Matrix::over(format_, kTrunkOutputs, kHiddenWidth, copies_[turn % kCopies].data()), input, output);
    return time.seconds();
  }

 private:
  // Even in int8, this many are too large for any cache.
  static constexpr size_t kCopies = 6;

  WeightFormat format_;
  std::vector<HostMemory> copies_;
};

}  // namespace

void report_cpu_kernels() {
  KernelBench bench;
  bench.report("BF16", kTrunkShape,
               {{.rows = 1, .against_memory = true, .against_ggml = true},
                {.rows = 8},
                {.rows = 64, .against_arithmetic = true},
                {.rows = 256, .against_arithmetic = true}});
  bench.report(
      "MXFP4", kExpertShape,
      {{.rows = 1, .against_ggml = true}, {.rows = 8, .against_ggml = true}, {.rows = 64, .against_ggml = true}});
}

// With many cores, memory should be the limit for every format.
void report_one_row_kernels() {
  KernelBench bench;
  bench.report("BF16", kTrunkShape, {{.rows = 1, .against_memory = true}});
  bench.report("MXFP4", kExpertShape, {{.rows = 1, .against_memory = true}});
}

// A shared machine's speed drifts. So the formats alternate product by product, and each turn gives its own ratio.
void report_packed_products() {
  const std::vector<uint16_t> weights = normal_weights();
  const Matrix matrix{WeightFormat::kBf16, kTrunkOutputs, kHiddenWidth, std::as_bytes(std::span(weights)).data()};
  const std::vector<std::byte> packed_bytes = pack_bf16(matrix).value();
  const MatrixCopies bf16(WeightFormat::kBf16, std::as_bytes(std::span(weights)));
  const MatrixCopies packed(WeightFormat::kPackedBf16, packed_bytes);
  const MatrixCopies int8(WeightFormat::kInt8, int8_bytes(matrix));
  CpuBackend backend(usable_cores());
  const size_t patch_bytes =
      packed_bytes.size() - Matrix{WeightFormat::kPackedBf16, kTrunkOutputs, kHiddenWidth}.patches_offset();
  fmt::print("Packed products on {}; {} x {} normal weights, {:.3f}% of them patches; medians of alternating turns\n",
             backend.description(), kTrunkOutputs, kHiddenWidth,
             100 * ratio(patch_bytes / sizeof(PackedPatch), weights.size()));

  using RowsAndTurns = std::pair<size_t, size_t>;
  for (const auto& [rows, turns] : {RowsAndTurns{1, 301}, {2, 61}, {4, 61}, {8, 61}, {64, 31}}) {
    const HostMemory memory(rows * (kHiddenWidth + 2 * kTrunkOutputs) * sizeof(float));
    const Rows input = Rows::dense(memory.data(), rows, kHiddenWidth);
    const Rows expected = Rows::dense(input.row(rows), rows, kTrunkOutputs);
    const Rows output = Rows::dense(expected.row(rows), rows, kTrunkOutputs);
    fill_randomly(input);

    std::vector<double> bf16_seconds;
    std::vector<double> packed_speedups;
    std::vector<double> int8_speedups;
    for (size_t turn = 0; turn < turns; ++turn) {
      bf16_seconds.push_back(bf16.time_product(backend, turn, input, expected));
      packed_speedups.push_back(bf16_seconds.back() / packed.time_product(backend, turn, input, output));
      require(std::memcmp(output.data, expected.data, rows * kTrunkOutputs * sizeof(float)) == 0,
              "the packed product has the bits of BF16");
      int8_speedups.push_back(bf16_seconds.back() / int8.time_product(backend, turn, input, output));
    }
    const double seconds = median(bf16_seconds);
    fmt::print("  {}: BF16 {:.1f} GB/s, {:.0f} GFLOP/s; packed {:.2f}x as fast; int8 {:.2f}x\n", rows_text(rows),
               bf16.size_bytes() / seconds / 1e9, ratio(2 * rows * weights.size(), seconds) / 1e9,
               median(packed_speedups), median(int8_speedups));
  }
}

}  // namespace millrace
