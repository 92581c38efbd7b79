// The GPU's products beside its ceilings and cuBLAS, and the other operations of a layer at the released widths.
#include <cublas_v2.h>

#include <algorithm>

#include "base/error.h"
#include "base/floats.h"
#include "benchmarks.h"
#include "compute/cuda/cuda_backend.h"
#include "compute/packed_bf16.h"
#include "gpu_bench.h"

namespace millrace {
namespace {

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
  ProductBench(GpuBench& bench, cuda::CudaBackend& backend)
      : bench_(bench),
        backend_(backend),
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
    const std::vector<double> seconds = time_seconds(
        {{&backend_, with_cublas}, bench_.products(bf16_, input, output), bench_.products(packed_, input, output)});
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
    const std::vector<double> seconds = time_seconds({{&backend_, with_cublas},
                                                      bench_.products(std::span(bf16_).first(2), input, output),
                                                      bench_.products(std::span(packed_).first(2), input, output)});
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
      const Rows output = bench_.random_rows(kExpertsPerToken * rows, kExpertLatentWidth);
      const double seconds = time_seconds({bench_.experts(matrices, input, output)})[0];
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
    const double copied = ratio(2 * kGiB, time_seconds({{&backend_, copy}})[0]);
    double read = 0;
    for (size_t trial = 0; trial < 3; ++trial)
      read = std::max(read, backend_.link()->measure_memory_bytes_per_second());
    memory_bytes_per_second_ = std::max(copied, read);
    fmt::print("  Ceilings: memory {:.0f} GB/s in reads and {:.0f} GB/s in copies; {:.0f} TFLOP/s\n", read / 1e9,
               copied / 1e9, backend_.link()->measure_operations_per_second() / 1e12);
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

  GpuBench& bench_;
  cuda::CudaBackend& backend_;
  Cublas cublas_;
  std::vector<std::byte> host_bf16_;
  std::vector<Matrix> bf16_;
  std::vector<Matrix> packed_;
  double memory_bytes_per_second_ = 0;
};

}  // namespace

void report_gpu_kernels() {
  cuda::CudaBackend backend(usable_cuda_gpu(), Cancellation::never());
  GpuBench bench(backend);
  fmt::print("Kernels on {}; random weights, the median of interleaved rounds\n", backend.description());
  ProductBench products(bench, backend);
  products.report_few_rows(1);
  products.report_few_rows(8);
  products.report_many_rows(2048);
  products.report_experts();
  for (const LayerOperation& operation : layer_operations()) {
    bench.clear();
    fmt::print("  {}: {:.1f} us\n", operation.name, time_seconds({operation.prepare(bench)})[0] * 1e6);
  }
}

}  // namespace millrace
