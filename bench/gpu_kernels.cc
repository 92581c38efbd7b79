// The GPU's products beside its ceilings and cuBLAS, and the other operations of a layer at the released widths.
#include <cublas_v2.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "benchmarks.h"
#include "compute/cuda/cuda_backend.h"
#include "compute/cuda/gpu.h"
#include "compute/packed_bf16.h"

namespace millrace {
namespace {

constexpr size_t kCycledBytes = 2 * kGiB;
constexpr size_t kMaxCopies = 256;
constexpr size_t kRounds = 7;
constexpr double kLeastRoundSeconds = 0.005;
constexpr size_t kExpertsPerToken = 16;
constexpr size_t kHeads = 96;
constexpr size_t kHeadWidth = 128;

int usable_gpu() {
  const GpuSearch search = find_gpu();
  if (!search.ordinal) fail("{}; {}", search.reason, search.remedy);
  return *search.ordinal;
}

// A GPU, random operands on it, and a way to time it. Operands last until clear().
class GpuBench {
 public:
  // Does some work, and returns how many times it did it.
  using Work = std::function<size_t()>;

  GpuBench() : backend_(usable_gpu(), Cancellation::never()) {}

  cuda::CudaBackend& backend() { return backend_; }
  void clear() { buffers_.clear(); }

  std::byte* place(std::span<const std::byte> bytes) {
    std::byte* address = buffers_.emplace_back(backend_.allocate(bytes.size()))->address();
    backend_.upload(bytes, address);
    return address;
  }

  Rows random_rows(size_t count, size_t width) {
    std::vector<float> values(count * width);
    for (float& value : values) value = static_cast<float>(2 * random_.uniform() - 1);
    return Rows::dense(place(std::as_bytes(std::span(values))), count, width);
  }

  // Enough copies that no cache holds any by the time it is next used.
  std::vector<Matrix> place_copies(WeightFormat format, size_t rows, size_t columns, std::span<const std::byte> bytes) {
    const std::byte* first = place(bytes);
    const size_t stride = round_up(bytes.size(), 256);
    const size_t count = std::min<size_t>(divide_up(kCycledBytes, stride), kMaxCopies);
    std::byte* memory = buffers_.emplace_back(backend_.allocate(count * stride))->address();
    std::vector<Matrix> copies;
    for (size_t index = 0; index < count; ++index) {
      cuda::copy_bytes(backend_.queue(), first, memory + index * stride, bytes.size());
      copies.push_back(Matrix::over(format, rows, columns, memory + index * stride));
    }
    backend_.finish();
    return copies;
  }

  std::vector<float> download(Rows dense) {
    std::vector<float> values(dense.count * dense.width);
    backend_.download(dense.data, std::as_writable_bytes(std::span(values)));
    return values;
  }

  // Bell-shaped, as trained weights are, so that a pack has patches.
  std::vector<std::byte> random_bf16(size_t count) {
    std::vector<std::byte> bytes(2 * count);
    for (uint16_t& weight : std::span(reinterpret_cast<uint16_t*>(bytes.data()), count)) {
      const uint64_t bits = random_.next();
      int32_t sum = 0;
      for (size_t part = 0; part < 4; ++part) sum += static_cast<int16_t>(bits >> 16 * part);
      weight = truncate_to_bf16(static_cast<float>(sum) * 5e-7F);
    }
    return bytes;
  }

  // The codes, then their scales.
  std::vector<std::byte> random_mxfp4(size_t count) {
    std::vector<std::byte> bytes(count / 2 + count / kMxfp4BlockColumns);
    for (size_t index = 0; index < bytes.size(); ++index)
      bytes[index] = static_cast<std::byte>(index < count / 2 ? random_.next() : 118 + random_.below(4));
    return bytes;
  }

  // How long each work takes once, launches included: the median of rounds in which the works alternate.
  std::vector<double> time_seconds(const std::vector<Work>& works) {
    std::vector<std::vector<double>> rounds(works.size());
    for (size_t turn = 0; turn < kRounds * works.size(); ++turn) {
      const Work& work = works[turn % works.size()];
      const Stopwatch warm_up;
      work();
      backend_.finish();
      const auto repeats = 1 + static_cast<size_t>(kLeastRoundSeconds / warm_up.seconds());
      const Stopwatch time;
      size_t times = 0;
      for (size_t repeat = 0; repeat < repeats; ++repeat) times += work();
      backend_.finish();
      rounds[turn % works.size()].push_back(time.seconds() / static_cast<double>(times));
    }
    std::vector<double> medians(works.size());
    std::transform(rounds.begin(), rounds.end(), medians.begin(), median);
    return medians;
  }

 private:
  cuda::CudaBackend backend_;
  Random random_{1};
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed: {}; check the GPU", cublasGetStatusString(status));
}

// cuBLAS's default mode does not round float32 to TF32, so its accuracy can be compared with ours.
class Cublas {
 public:
  explicit Cublas(cudaStream_t stream) {
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle));
    handle_.reset(handle, cublasDestroy);
    check(cublasSetStream(handle, stream));
  }

  // Weights, inputs and outputs are all of `type`, and the sums float32.
  void multiply(cudaDataType type, const void* weights, const void* input, size_t rows, void* output) const {
    const float one = 1;
    const float zero = 0;
    check(cublasGemmEx(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, kTrunkOutputs, static_cast<int>(rows), kHiddenWidth,
                       &one, weights, type, kHiddenWidth, input, type, kHiddenWidth, &zero, output, type, kTrunkOutputs,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

 private:
  std::shared_ptr<cublasContext> handle_;
};

class ProductBench {
 public:
  explicit ProductBench(GpuBench& bench)
      : bench_(bench),
        backend_(bench.backend()),
        cublas_(backend_.queue().stream()),
        host_bf16_(bench.random_bf16(kTrunkOutputs * kHiddenWidth)),
        bf16_(bench.place_copies(WeightFormat::kBf16, kTrunkOutputs, kHiddenWidth, host_bf16_)) {
    const std::optional<std::vector<std::byte>> packed = pack_bf16(host_matrix());
    if (!packed) fail("the random weights do not pack; this is a bug");
    packed_ = bench.place_copies(WeightFormat::kPackedBf16, kTrunkOutputs, kHiddenWidth, *packed);
    report_ceilings();
    fmt::print("  Trunk products are {} x {}; the pack has {:.2f} patches a row\n", kTrunkOutputs, kHiddenWidth,
               ratio(packed->size() - packed_[0].patches_offset(), 4 * kTrunkOutputs));
  }

  void report_few_rows(size_t rows) {
    const Rows input = bench_.random_rows(rows, kHiddenWidth);
    const Rows output = bench_.random_rows(rows, kTrunkOutputs);
    const std::byte* rounded_input = bench_.place(bench_.random_bf16(rows * kHiddenWidth));
    const auto with_cublas = [&] {
      for (const Matrix& weights : bf16_)
        cublas_.multiply(CUDA_R_16BF, weights.values, rounded_input, rows, output.data);
      return bf16_.size();
    };
    const std::vector<double> seconds =
        bench_.time_seconds({with_cublas, products(bf16_, input, output), products(packed_, input, output)});
    check_products(input, output);
    const double bytes_per_second = ratio(host_bf16_.size(), seconds[1]);
    fmt::print("  {}: BF16 {:.1f} us ({:.0f} GB/s), packed {:.1f} us, cuBLAS BF16 {:.1f} us\n", rows_text(rows),
               seconds[1] * 1e6, bytes_per_second / 1e9, seconds[2] * 1e6, seconds[0] * 1e6);
    print_ratio(bytes_per_second / memory_bytes_per_second_, "memory bandwidth");
    print_ratio(seconds[0] / seconds[1], "cuBLAS's speed");
    if (rows == 1) print_ratio(seconds[1] / seconds[2], "BF16's speed when packed");
  }

  void report_many_rows(size_t rows) {
    const Rows input = bench_.random_rows(rows, kHiddenWidth);
    const Rows output = bench_.random_rows(rows, kTrunkOutputs);
    std::vector<float> widened(kTrunkOutputs * kHiddenWidth);
    widen_bf16(host_bf16_, widened.data());
    const std::byte* f32 = bench_.place(std::as_bytes(std::span(widened)));
    const auto with_cublas = [&] {
      cublas_.multiply(CUDA_R_32F, f32, input.data, rows, output.data);
      return size_t{1};
    };
    const std::vector<double> seconds =
        bench_.time_seconds({with_cublas, products(std::span(bf16_).first(2), input, output),
                             products(std::span(packed_).first(2), input, output)});
    const double error = check_products(input, output);
    with_cublas();
    const double cublas_error = error_of(input, output);
    const auto tflops = [&](double time) { return ratio(2 * rows * kTrunkOutputs * kHiddenWidth, time) / 1e12; };
    fmt::print(
        "  {} rows: BF16 {:.1f} TFLOP/s, packed {:.1f}, cuBLAS float32 {:.1f}; errors {:.1e} and cuBLAS's {:.1e}\n",
        rows, tflops(seconds[1]), tflops(seconds[2]), tflops(seconds[0]), error, cublas_error);
    print_ratio(seconds[0] / seconds[1], "cuBLAS's speed");
    print_ratio(seconds[0] / seconds[2], "cuBLAS's speed when packed");
    print_ratio(cublas_error / error, "cuBLAS's accuracy");
  }

  void report_experts() {
    const std::vector<std::byte> bytes = bench_.random_mxfp4(kExpertInnerWidth * kExpertLatentWidth);
    const std::vector<Matrix> matrices =
        bench_.place_copies(WeightFormat::kMxfp4, kExpertInnerWidth, kExpertLatentWidth, bytes);
    for (const size_t rows : {1, 8, 24, 144}) {
      const Rows input = bench_.random_rows(rows, kExpertLatentWidth);
      const Rows inner = bench_.random_rows(rows, kExpertInnerWidth);
      backend_.multiply(matrices[0], input, inner);
      require(error_of(input, inner,
                       Matrix::over(WeightFormat::kMxfp4, kExpertInnerWidth, kExpertLatentWidth, bytes.data())) <
                  kMostRelativeError,
              "the timed product is right");
      const double seconds = time_experts(matrices, input);
      const double bytes_per_second = ratio(3 * kExpertsPerToken * bytes.size(), seconds);
      fmt::print("  {} MXFP4 experts, {} each: {:.1f} us ({:.0f} GB/s, {:.1f} TFLOP/s)\n", kExpertsPerToken,
                 rows_text(rows), seconds * 1e6, bytes_per_second / 1e9,
                 ratio(6 * kExpertsPerToken * rows * kExpertInnerWidth * kExpertLatentWidth, seconds) / 1e12);
      if (rows == 1) print_ratio(bytes_per_second / memory_bytes_per_second_, "memory bandwidth");
    }
  }

 private:
  Matrix host_matrix() const { return {WeightFormat::kBf16, kTrunkOutputs, kHiddenWidth, host_bf16_.data()}; }

  void report_ceilings() {
    const auto memory = backend_.allocate(2 * kGiB);
    const auto copy = [&] {
      cuda::check(cudaMemcpyAsync(memory->address(), memory->address() + kGiB, kGiB, cudaMemcpyDefault,
                                  backend_.queue().stream()),
                  "copy");
      return size_t{1};
    };
    const double copied = ratio(2 * kGiB, bench_.time_seconds({copy})[0]);
    double read = 0;
    for (size_t trial = 0; trial < 3; ++trial)
      read = std::max(read, backend_.link()->measure_memory_bytes_per_second());
    memory_bytes_per_second_ = std::max(copied, read);
    fmt::print("  Ceilings: memory {:.0f} GB/s in reads and {:.0f} GB/s in copies; {:.0f} TFLOP/s\n", read / 1e9,
               copied / 1e9, backend_.link()->measure_operations_per_second() / 1e12);
  }

  GpuBench::Work products(std::span<const Matrix> matrices, Rows input, Rows output) {
    return [this, matrices, input, output] {
      for (const Matrix& weights : matrices) backend_.multiply(weights, input, output);
      return matrices.size();
    };
  }

  double error_of(Rows input, Rows output, std::optional<Matrix> weights = std::nullopt) {
    std::vector<float> inputs = bench_.download(input);
    std::vector<float> outputs = bench_.download(output);
    return relative_error(weights.value_or(host_matrix()), Rows::dense(inputs.data(), input.count, input.width),
                          Rows::dense(outputs.data(), output.count, output.width));
  }

  // Checks the packed product in `output` against BF16's bits and against float64, and returns its error.
  double check_products(Rows input, Rows output) {
    const std::vector<float> packed = bench_.download(output);
    backend_.add(output, output);  // So that a product that wrote nothing would not pass.
    backend_.multiply(bf16_[0], input, output);
    require(packed == bench_.download(output), "a pack gives the bits of BF16");
    const double error = error_of(input, output);
    require(error < kMostRelativeError, "the timed product is right");
    return error;
  }

  // A token's experts in one call: the gate and up products, the activation and the down product.
  double time_experts(std::span<const Matrix> matrices, Rows input) {
    const Rows output = bench_.random_rows(kExpertsPerToken * input.count, kExpertLatentWidth);
    std::vector<uint32_t> input_rows(input.count);
    std::iota(input_rows.begin(), input_rows.end(), 0);
    std::vector<ExpertWork> work;
    for (size_t first = 0; first + 3 <= matrices.size(); first += 3) {
      work.push_back(
          {matrices[first], matrices[first + 1],
           Matrix::over(WeightFormat::kMxfp4, kExpertLatentWidth, kExpertInnerWidth, matrices[first + 2].values),
           input_rows, output.rows(work.size() % kExpertsPerToken * input.count, input.count)});
    }
    const auto run_all = [&] {
      const size_t calls = work.size() / kExpertsPerToken;
      for (size_t call = 0; call < calls; ++call)
        backend_.run_experts(std::span(work).subspan(call * kExpertsPerToken, kExpertsPerToken), input, {4, 25});
      return calls;
    };
    return bench_.time_seconds({run_all})[0];
  }

  GpuBench& bench_;
  cuda::CudaBackend& backend_;
  Cublas cublas_;
  std::vector<std::byte> host_bf16_;
  std::vector<Matrix> bf16_;
  std::vector<Matrix> packed_;
  double memory_bytes_per_second_ = 0;
};

void report_products(GpuBench& bench) {
  ProductBench products(bench);
  products.report_few_rows(1);
  products.report_few_rows(8);
  products.report_many_rows(2048);
  products.report_experts();
  bench.clear();
}

void report_operation(GpuBench& bench, std::string_view what, const std::function<void()>& operation) {
  const auto twice = [&] {
    operation();
    operation();
    return size_t{2};
  };
  fmt::print("  {}: {:.1f} us\n", what, bench.time_seconds({twice})[0] * 1e6);
}

void report_packed_product(GpuBench& bench, size_t outputs, size_t columns) {
  const std::vector<std::byte> bf16 = bench.random_bf16(outputs * columns);
  const auto packed = pack_bf16({WeightFormat::kBf16, outputs, columns, bf16.data()}).value_or(bf16);
  const std::vector<Matrix> copies = bench.place_copies(WeightFormat::kPackedBf16, outputs, columns, packed);
  const Rows input = bench.random_rows(1, columns);
  const Rows output = bench.random_rows(1, outputs);
  size_t turn = 0;
  report_operation(bench, fmt::format("Packed {} x {} ({}), 1 row", outputs, columns, format_bytes(packed.size())),
                   [&] { bench.backend().multiply(copies[turn++ % copies.size()], input, output); });
  bench.clear();
}

void report_row_operations(GpuBench& bench) {
  Backend& backend = bench.backend();
  std::vector<Rows> rows(6);
  for (Rows& row : rows) row = bench.random_rows(1, kHiddenWidth);
  const float* weights = bench.random_rows(1, kHiddenWidth).data;
  report_operation(bench, "An addition, 1 row", [&] { backend.add(rows[1], rows[0]); });
  report_operation(bench, "A norm, 1 row", [&] { backend.rms_norm(rows[1], weights, 1e-5F, rows[0]); });
  report_operation(bench, "A mix of 5 residuals, 1 row",
                   [&] { backend.mix_residuals(std::span(rows).subspan(1), weights, 1e-5F, rows[0]); });
  report_operation(bench, "Routing with its read-back, 1 row", [&] {
    backend.route({weights, 16, 1}, rows[1].columns(0, 896));
  });
}

void report_kda(GpuBench& bench, size_t rows) {
  KdaWeights weights{kHeads, kHeadWidth, 4, -5};
  weights.conv = weights.decay_bias = weights.decay_rate = bench.random_rows(4, 3 * weights.width()).data;
  const Rows input = bench.random_rows(rows, weights.input_width());
  const Rows output = bench.random_rows(rows, weights.width());
  const KdaSequence sequence{0, rows, rows, bench.random_rows(1, weights.state_floats()).data};
  report_operation(bench, fmt::format("KDA, {}", rows_text(rows)), [&] {
    bench.backend().run_kda(weights, input, {&sequence, 1}, output);
  });
}

void report_attention(GpuBench& bench, size_t rows, size_t positions) {
  constexpr size_t kLatentWidth = 512;
  constexpr size_t kExpandedWidth = kHeads * 2 * kHeadWidth;
  const AttentionWeights weights{kHeads,
                                 kHeadWidth,
                                 64,
                                 kHeadWidth,
                                 {WeightFormat::kBf16, kExpandedWidth, kLatentWidth,
                                  bench.place(bench.random_bf16(kExpandedWidth * kLatentWidth))}};
  const Rows entries = bench.random_rows(positions, weights.entry_width());
  std::vector<float*> pages;
  for (size_t first = 0; first < positions; first += kPagePositions) pages.push_back(entries.row(first));
  const std::vector<AttentionContext> contexts(rows, {pages, positions});
  const Rows queries = bench.random_rows(rows, kHeads * (kHeadWidth + weights.shared_key_width));
  const Rows output = bench.random_rows(rows, kHeads * kHeadWidth);
  report_operation(bench, fmt::format("Latent attention, {} on {} positions", rows_text(rows), positions),
                   [&] { bench.backend().attend(weights, queries, contexts, output); });
}

}  // namespace

void report_gpu_kernels() {
  GpuBench bench;
  fmt::print("Kernels on {}; random weights, the median of interleaved rounds\n", bench.backend().description());
  report_products(bench);
  report_packed_product(bench, kHiddenWidth, kHeads * kHeadWidth);
  for (const size_t outputs : {6144, 3584, 896, 128}) report_packed_product(bench, outputs, kHiddenWidth);
  report_row_operations(bench);
  for (const size_t rows : {1, 512}) report_kda(bench, rows);
  for (const size_t positions : {128, 32768}) report_attention(bench, 1, positions);
  report_attention(bench, 512, 4096);
}

}  // namespace millrace
