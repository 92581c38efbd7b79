// The Vulkan backend beside the CUDA backend on the same GPU, and its one-row products beside ggml's Vulkan backend.
#include "base/error.h"
#include "benchmarks.h"
#include "compute/cuda/search.h"
#include "compute/packed_bf16.h"
#include "compute/vulkan/search.h"
#include "ggml_baseline.h"
#include "gpu_bench.h"

namespace millrace {
namespace {

std::unique_ptr<Backend> open_same_card(Backend& cuda) {
  const VulkanSearch search = find_vulkan_gpus();
  if (search.gpus.empty()) fail("{}; {}", search.reason, search.remedy);
  for (const VulkanGpu& gpu : search.gpus) {
    if (!gpu.lack.empty()) continue;
    std::unique_ptr<Backend> backend = make_vulkan_backend(gpu.number, gpu.best_access);
    if (backend->gpu()->card() == cuda.gpu()->card()) return backend;
  }
  fail("Vulkan does not show the {}; check vulkaninfo", cuda.description());
}

class SideBySide {
 public:
  // Also returns the rows that the work fills, if they are to be compared.
  using Preparation = std::function<std::pair<GpuWork, Rows>(GpuBench&)>;

  SideBySide(Backend& cuda, Backend& vulkan) : cuda_(cuda), vulkan_(vulkan) {}

  // Returns Vulkan's seconds.
  double report(std::string_view name, const Preparation& prepare) {
    const auto [on_cuda, cuda_output] = prepare(cuda_);
    const auto [on_vulkan, vulkan_output] = prepare(vulkan_);
    const std::vector<double> seconds = time_seconds({on_cuda, on_vulkan});
    require(cuda_.download(cuda_output) == vulkan_.download(vulkan_output), "Vulkan gives CUDA's bits");
    fmt::print("  {}: {:.1f} us, CUDA {:.1f} us; {:.2f} of its speed\n", name, seconds[1] * 1e6, seconds[0] * 1e6,
               seconds[0] / seconds[1]);
    cuda_.clear();
    vulkan_.clear();
    return seconds[1];
  }

  double report_product(std::string_view name, const Matrix& shape, std::span<const std::byte> bytes, size_t rows) {
    return report(fmt::format("{} {} x {}, {}", name, shape.rows, shape.columns, rows_text(rows)),
                  [&](GpuBench& bench) {
                    std::vector<Matrix> copies = bench.place_copies(shape.format, shape.rows, shape.columns, bytes);
                    if (rows > 64) copies.resize(2);
                    const Rows input = bench.random_rows(rows, shape.columns);
                    const Rows output = bench.random_rows(rows, shape.rows);
                    return std::pair(bench.products(copies, input, output), output);
                  });
  }

  void report_experts(std::span<const std::byte> bytes, size_t rows) {
    report(fmt::format("{} MXFP4 experts, {} each", kExpertsPerToken, rows_text(rows)), [&](GpuBench& bench) {
      const std::vector<Matrix> copies =
          bench.place_copies(WeightFormat::kMxfp4, kExpertInnerWidth, kExpertLatentWidth, bytes);
      const Rows input = bench.random_rows(rows, kExpertLatentWidth);
      const Rows output = bench.random_rows(kExpertsPerToken * rows, kExpertLatentWidth);
      return std::pair(bench.experts(copies, input, output), output);
    });
  }

 private:
  GpuBench cuda_;
  GpuBench vulkan_;
};

void report_ggml_vulkan(const Matrix& weights, double own_seconds) {
  constexpr size_t kCopies = 24;
  const std::unique_ptr<Baseline> ggml = make_ggml_vulkan_baseline(std::vector(kCopies, weights));
  if (!ggml) return;
  Random random(1);
  std::vector<float> input(weights.columns);
  for (float& value : input) value = static_cast<float>(2 * random.uniform() - 1);
  std::vector<float> output(weights.rows);
  const Rows from = Rows::dense(input.data(), 1, input.size());
  const Rows to = Rows::dense(output.data(), 1, output.size());
  std::vector<double> rounds(15);
  for (double& seconds : rounds) seconds = ggml->run(from, to) / kCopies;
  print_ratio(median(rounds) / own_seconds, fmt::format("ggml's speed ({:.1f} us, with an error of {:.1e})",
                                                        median(rounds) * 1e6, relative_error(weights, from, to)));
}

}  // namespace

void report_vulkan_kernels() {
  const std::unique_ptr<Backend> cuda = make_cuda_backend(usable_cuda_gpu());
  const std::unique_ptr<Backend> vulkan = open_same_card(*cuda);
  fmt::print("Kernels on {}; random weights, the median of interleaved rounds\n", vulkan->description());
  GpuBench source(*cuda);
  const std::vector<std::byte> bf16_bytes = source.random_bf16(kTrunkOutputs * kHiddenWidth);
  const std::vector<std::byte> mxfp4_bytes = source.random_mxfp4(kTrunkOutputs * kHiddenWidth);
  const Matrix bf16 = Matrix::over(WeightFormat::kBf16, kTrunkOutputs, kHiddenWidth, bf16_bytes.data());
  const Matrix mxfp4 = Matrix::over(WeightFormat::kMxfp4, kTrunkOutputs, kHiddenWidth, mxfp4_bytes.data());
  const std::vector<std::byte> packed_bytes = pack_bf16(bf16).value_or(std::vector<std::byte>());
  const std::vector<std::byte> expert_bytes = source.random_mxfp4(kExpertInnerWidth * kExpertLatentWidth);

  SideBySide both(*cuda, *vulkan);
  for (const size_t rows : {1, 8, 512}) {
    const double bf16_seconds = both.report_product("BF16", bf16, bf16_bytes, rows);
    if (rows == 1) report_ggml_vulkan(bf16, bf16_seconds);
    both.report_product("Packed", {WeightFormat::kPackedBf16, kTrunkOutputs, kHiddenWidth}, packed_bytes, rows);
    const double mxfp4_seconds = both.report_product("MXFP4", mxfp4, mxfp4_bytes, rows);
    if (rows == 1) report_ggml_vulkan(mxfp4, mxfp4_seconds);
  }
  for (const size_t rows : {1, 8, 24, 144}) both.report_experts(expert_bytes, rows);
  for (const LayerOperation& operation : layer_operations())
    both.report(operation.name,
                [&](GpuBench& bench) { return std::pair(operation.prepare(bench), bench.random_rows(1, 1)); });
}

}  // namespace millrace
