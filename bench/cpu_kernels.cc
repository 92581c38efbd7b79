#include <algorithm>
#include <cmath>
#include <thread>

#include "accuracy.h"
#include "base/error.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "compute/cpu/cpu_backend.h"
#include "ggml_baseline.h"
#include "measure/floor.h"
#include "targets.h"

namespace millrace {
namespace {

constexpr size_t kRounds = 5;
constexpr size_t kCycledBytes = kGiB;

// A target of 0 is none.
struct Case {
  size_t rows;
  double least_of_memory = 0;
  double least_of_arithmetic = 0;
  double least_of_ggml = 0;
};

// Random matrices of one shape, together too large for any cache.
struct WeightSet {
  HostMemory memory;
  std::vector<Matrix> matrices;

  explicit WeightSet(Matrix shape) {
    const size_t value_bytes = shape.rows * shape.row_bytes();
    const size_t matrix_bytes = value_bytes + shape.rows * shape.row_scale_bytes();
    memory = HostMemory(round_up(kCycledBytes, matrix_bytes));
    Random random(1);
    // Either sign and any mantissa, at magnitudes near 2^-7; or any codes, under four neighbouring scales.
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
  explicit KernelBench(size_t threads) : backend_(threads), pool_(threads), trial_memory_(make_trial_memory(pool_)) {
    fmt::print("Kernels on {}; random weights, the best of {} interleaved rounds\n", backend_.description(), kRounds);
  }

  void report(std::string_view name, Matrix shape, std::initializer_list<Case> cases) {
    const WeightSet weights(shape);
    const std::unique_ptr<Baseline> ggml = make_ggml_baseline(weights.matrices, pool_.size());
    for (const Case& test : cases) {
      fmt::print("  {} {} x {}, {} row{}: ", name, shape.rows, shape.columns, test.rows, test.rows == 1 ? "" : "s");
      report_case(weights, test.least_of_ggml > 0 || test.rows <= 64 ? ggml.get() : nullptr, test);
    }
  }

 private:
  void report_case(const WeightSet& weights, Baseline* ggml, const Case& test) {
    const Matrix& last = weights.matrices.back();
    const HostMemory memory(test.rows * (last.columns + last.rows) * sizeof(float));
    const Rows input = Rows::dense(memory.data(), test.rows, last.columns);
    const Rows output = Rows::dense(input.row(test.rows), test.rows, last.rows);
    Random random(2);
    std::generate_n(input.data, input.count * input.width,
                    [&] { return static_cast<float>(2 * random.uniform() - 1); });

    double seconds = INFINITY;
    double ggml_seconds = INFINITY;
    Ceilings ceilings;
    for (size_t round = 0; round < kRounds; ++round) {
      raise_to_trial(ceilings, pool_, trial_memory_);
      const Stopwatch time;
      for (const Matrix& matrix : weights.matrices) backend_.multiply(matrix, input, output);
      seconds = std::min(seconds, time.seconds());
      require(relative_error(last, input, output) < 1e-6, "the timed product is right");
      if (ggml == nullptr) continue;
      ggml_seconds = std::min(ggml_seconds, ggml->run(input, output));
      require(relative_error(last, input, output) < 2e-2, "ggml computes the same product");
      // Its OpenMP threads spin for a while, which would slow the next trial.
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
    if (test.least_of_memory > 0)
      report_ratio("memory bandwidth", bytes / seconds / ceilings.memory_bytes_per_second, test.least_of_memory);
    if (test.least_of_arithmetic > 0)
      report_ratio("the FMA peak", operations / seconds / ceilings.operations_per_second, test.least_of_arithmetic);
    if (test.least_of_ggml > 0 && ggml != nullptr)
      report_ratio("ggml's speed", ggml_seconds / seconds, test.least_of_ggml);
  }

  CpuBackend backend_;
  ThreadPool pool_;
  HostMemory trial_memory_;
};

}  // namespace

// For a machine with many cores, where memory should be the limit for every format.
void report_one_row_targets(size_t threads) {
  KernelBench bench(threads);
  bench.report("BF16", {WeightFormat::kBf16, 12288, 7168}, {{.rows = 1, .least_of_memory = 0.8}});
  bench.report("MXFP4", {WeightFormat::kMxfp4, 3072, 3584}, {{.rows = 1, .least_of_memory = 0.8}});
}

void report_kernel_targets(size_t threads) {
  KernelBench bench(threads);
  bench.report("BF16", {WeightFormat::kBf16, 12288, 7168},
               {{.rows = 1, .least_of_memory = 0.9, .least_of_ggml = 1},
                {.rows = 8},
                {.rows = 64, .least_of_arithmetic = 0.75},
                {.rows = 256, .least_of_arithmetic = 0.75}});
  bench.report(
      "MXFP4", {WeightFormat::kMxfp4, 3072, 3584},
      {{.rows = 1, .least_of_ggml = 0.8}, {.rows = 8, .least_of_ggml = 1.4}, {.rows = 64, .least_of_ggml = 1.4}});
}

}  // namespace millrace
