// Measures the GPU's kernels against their targets. It is a program of its own, since it needs cuBLAS to start.
#include <cstdio>

#include "base/error.h"
#include "gpu_bench.h"

int main() {
  using namespace millrace;
  try {
    GpuBench bench;
    fmt::print("Kernels on {}; random weights, the median of interleaved rounds\n", bench.backend().description());
    report_gpu_product_targets(bench);
    report_gpu_operations(bench);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "millrace-gpu-targets: %s\n", error.what());
    return 1;
  }
  return 0;
}
