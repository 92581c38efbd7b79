// The benchmarks that call the engine's parts directly. scripts/benchmark builds this program and runs it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <span>

#include "base/error.h"
#include "base/floats.h"
#include "benchmarks.h"

namespace millrace {
namespace {

double weight_at(const Matrix& row, size_t column) {
  if (row.format == WeightFormat::kBf16) return bf16_to_float(reinterpret_cast<const uint16_t*>(row.values)[column]);
  constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const int code = std::to_integer<int>(row.values[column / 2]) >> (column % 2 * 4) & 15;
  return std::ldexp(code < 8 ? kMagnitudes.at(code) : -kMagnitudes.at(code - 8),
                    std::to_integer<int>(row.scales[column / kMxfp4BlockColumns]) - 127);
}

void run_named(std::string_view name, std::span<char*> paths) {
  const auto is = [&](std::string_view known, size_t path_count = 0) {
    return name == known && paths.size() == path_count;
  };
  if (is("cache")) return report_cache();
  if (is("demo-drafts", 2)) return report_demo_drafts(paths[0], paths[1]);
  if (is("gpu-kernels")) return report_gpu_kernels();
  if (is("grammar", 3)) return report_grammar(paths[0], paths[1], paths[2]);
  if (is("kernels")) return report_cpu_kernels();
  if (is("many-cores")) return report_one_row_kernels();
  if (is("packed")) return report_packed_products();
  if (is("scales")) return report_packed_scales();
  if (is("selection", 1)) return report_selection(paths[0]);
  if (is("sizes", 1)) return report_packed_sizes(paths[0]);
  if (is("slice", 1)) return report_slice(paths[0]);
  if (is("tower", 1)) return report_tower(paths[0]);
  if (is("vulkan-kernels")) return report_vulkan_kernels();
  fail("there is no benchmark {} that takes {} paths; use scripts/benchmark", quote(name), paths.size());
}

}  // namespace

#ifndef MILLRACE_HAS_CUBLAS
void report_gpu_kernels() { fail("this build has no CUDA or no cuBLAS; install both, and build again"); }
#endif

double relative_error(const Matrix& weights, Rows input, Rows output) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < weights.rows; index += 37) {
    const size_t row = index % input.count;
    double exact = 0;
    for (size_t column = 0; column < weights.columns; ++column)
      exact += weight_at(weights.row_range(index, 1), column) * input.row(row)[column];
    error += std::pow(output.row(row)[index] - exact, 2);
    size += exact * exact;
  }
  return std::sqrt(error / size);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

std::string rows_text(size_t count) { return fmt::format("{} row{}", count, count == 1 ? "" : "s"); }

void print_ratio(double value, std::string_view what) { fmt::print("    {:.2f} of {}\n", value, what); }

}  // namespace millrace

int main(int argc, char** argv) {
  // Figures come minutes apart, so a pipe should get each line at once.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  try {
    if (argc < 2) millrace::fail("no benchmark is named; use scripts/benchmark");
    millrace::run_named(argv[1], {argv + 2, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "millrace-bench: %s\n", error.what());
    return 1;
  }
  return 0;
}
