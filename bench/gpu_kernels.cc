// The GPU's products against its ceilings and cuBLAS.
#include <cublas_v2.h>

#include <numeric>

#include "accuracy.h"

#include "base/error.h"
#include "base/floats.h"
#include "compute/packed_bf16.h"
#include "gpu_bench.h"
#include "targets.h"

namespace millrace {
namespace {

// KDA's query matrix, and a routed expert.
constexpr size_t kOutputs = 12288;
constexpr size_t kColumns = 7168;
constexpr size_t kLatentWidth = 3584;
constexpr size_t kInnerWidth = 3072;
constexpr size_t kExpertsPerToken = 16;
constexpr double kMostError = 1e-6;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed: {}; check the GPU", cublasGetStatusString(status));
}

// Its default mode has TF32 off.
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
    check(cublasGemmEx(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, kOutputs, static_cast<int>(rows), kColumns, &one,
                       weights, type, kColumns, input, type, kColumns, &zero, output, type, kOutputs,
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
        host_bf16_(bench.random_bf16(kOutputs * kColumns)),
        bf16_(bench.place_copies(WeightFormat::kBf16, kOutputs, kColumns, host_bf16_)) {
    const std::optional<std::vector<std::byte>> packed = pack_bf16(host_matrix());
    if (!packed) fail("the random weights do not pack; this is a bug");
    packed_ = bench.place_copies(WeightFormat::kPackedBf16, kOutputs, kColumns, *packed);
    report_ceilings();
    fmt::print("  Trunk products are {} x {}; the pack has {:.2f} patches a row\n", kOutputs, kColumns,
               ratio(packed->size() - packed_[0].patches_offset(), 4 * kOutputs));
  }

  void report_few_rows(size_t rows) {
    const Rows input = bench_.random_rows(rows, kColumns);
    const Rows output = bench_.random_rows(rows, kOutputs);
    const std::byte* rounded_input = bench_.place(bench_.random_bf16(rows * kColumns));
    const auto with_cublas = [&] {
      for (const Matrix& weights : bf16_)
        cublas_.multiply(CUDA_R_16BF, weights.values, rounded_input, rows, output.data);
      return bf16_.size();
    };
    const std::vector<double> seconds =
        bench_.time_seconds({with_cublas, products(bf16_, input, output), products(packed_, input, output)});
    check_products(input, output);
    const double bytes_per_second = ratio(host_bf16_.size(), seconds[1]);
    fmt::print("  {} row{}: BF16 {:.1f} us ({:.0f} GB/s), packed {:.1f} us, cuBLAS BF16 {:.1f} us\n", rows,
               rows == 1 ? "" : "s", seconds[1] * 1e6, bytes_per_second / 1e9, seconds[2] * 1e6, seconds[0] * 1e6);
    report_ratio("memory bandwidth", bytes_per_second / memory_bytes_per_second_, 0.85);
    report_ratio("cuBLAS's speed", seconds[0] / seconds[1], 1);
    if (rows == 1) report_ratio("BF16's speed when packed", seconds[1] / seconds[2], 1.15);
  }

  void report_many_rows(size_t rows) {
    const Rows input = bench_.random_rows(rows, kColumns);
    const Rows output = bench_.random_rows(rows, kOutputs);
    std::vector<float> widened(kOutputs * kColumns);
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
    const auto tflops = [&](double time) { return ratio(2 * rows * kOutputs * kColumns, time) / 1e12; };
    fmt::print(
        "  {} rows: BF16 {:.1f} TFLOP/s, packed {:.1f}, cuBLAS float32 {:.1f}; errors {:.1e} and cuBLAS's {:.1e}\n",
        rows, tflops(seconds[1]), tflops(seconds[2]), tflops(seconds[0]), error, cublas_error);
    report_ratio("cuBLAS's speed", seconds[0] / seconds[1], 2);
    report_ratio("cuBLAS's speed when packed", seconds[0] / seconds[2], 2);
    report_ratio("cuBLAS's accuracy", cublas_error / error, 1);
  }

  void report_experts() {
    const std::vector<std::byte> bytes = bench_.random_mxfp4(kInnerWidth * kLatentWidth);
    const std::vector<Matrix> matrices = bench_.place_copies(WeightFormat::kMxfp4, kInnerWidth, kLatentWidth, bytes);
    for (const size_t rows : {1, 8, 24, 144}) {
      const Rows input = bench_.random_rows(rows, kLatentWidth);
      const Rows inner = bench_.random_rows(rows, kInnerWidth);
      backend_.multiply(matrices[0], input, inner);
      require(error_of(input, inner, Matrix::over(WeightFormat::kMxfp4, kInnerWidth, kLatentWidth, bytes.data())) <
                  kMostError,
              "the timed product is right");
      const double seconds = time_experts(matrices, input);
      const double bytes_per_second = ratio(3 * kExpertsPerToken * bytes.size(), seconds);
      fmt::print("  {} MXFP4 experts, {} row{} each: {:.1f} us ({:.0f} GB/s, {:.1f} TFLOP/s)\n", kExpertsPerToken, rows,
                 rows == 1 ? "" : "s", seconds * 1e6, bytes_per_second / 1e9,
                 ratio(6 * kExpertsPerToken * rows * kInnerWidth * kLatentWidth, seconds) / 1e12);
      if (rows == 1) report_ratio("memory bandwidth", bytes_per_second / memory_bytes_per_second_, 0.65);
    }
  }

 private:
  Matrix host_matrix() const { return {WeightFormat::kBf16, kOutputs, kColumns, host_bf16_.data()}; }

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
    fmt::print("  Ceilings: memory {:.0f} GB/s in reads and {:.0f} GB/s in copies; {:.0f} TFLOP/s with three terms\n",
               read / 1e9, copied / 1e9, backend_.link()->measure_operations_per_second() / 1e12);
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

  // `output` holds the packed product. Returns its error.
  double check_products(Rows input, Rows output) {
    const std::vector<float> packed = bench_.download(output);
    backend_.add(output, output);
    backend_.multiply(bf16_[0], input, output);
    require(packed == bench_.download(output), "a pack gives the bits of BF16");
    const double error = error_of(input, output);
    require(error < kMostError, "the timed product is right");
    return error;
  }

  // A token's experts in one call: both inward products, the activation and the outward product.
  double time_experts(std::span<const Matrix> matrices, Rows input) {
    const Rows output = bench_.random_rows(kExpertsPerToken * input.count, kLatentWidth);
    std::vector<uint32_t> input_rows(input.count);
    std::iota(input_rows.begin(), input_rows.end(), 0);
    std::vector<ExpertWork> work;
    for (size_t first = 0; first + 3 <= matrices.size(); first += 3) {
      work.push_back({matrices[first], matrices[first + 1],
                      Matrix::over(WeightFormat::kMxfp4, kLatentWidth, kInnerWidth, matrices[first + 2].values),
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

}  // namespace

void report_gpu_product_targets(GpuBench& bench) {
  ProductBench products(bench);
  products.report_few_rows(1);
  products.report_few_rows(8);
  products.report_many_rows(2048);
  products.report_experts();
  bench.clear();
}

}  // namespace millrace
