// The benchmarks that millrace-bench runs, and what they share.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "compute/operands.h"

namespace millrace {

// Each measures one subject and prints its figures. scripts/benchmark lists them.
void report_cache();
void report_cpu_kernels();
void report_demo_drafts(const std::filesystem::path& demo, const std::filesystem::path& prompts);
void report_gpu_kernels();
void report_grammar(const std::filesystem::path& tokenizer_folder, const std::filesystem::path& demo,
                    const std::filesystem::path& prompts);
void report_one_row_kernels();
void report_packed_products();
void report_packed_scales();
void report_packed_sizes(const std::filesystem::path& safetensors);
void report_selection(std::string_view device);
void report_slice(const std::filesystem::path& slice);
void report_tower(std::string_view device);
void report_vulkan_kernels();

// The products are timed on the shapes of KDA's query matrix, and of a routed expert's first matrix.
inline constexpr size_t kTrunkOutputs = 12288;
inline constexpr size_t kHiddenWidth = 7168;
inline constexpr size_t kExpertInnerWidth = 3072;
inline constexpr size_t kExpertLatentWidth = 3584;

// A product's error against float64, on a sample of its outputs. The weights are BF16 or MXFP4, in the host's memory.
double relative_error(const Matrix& weights, Rows input, Rows output);
inline constexpr double kMostRelativeError = 1e-6;

double median(std::vector<double> values);

// "1 row", "8 rows".
std::string rows_text(size_t count);
// Prints "0.95 of WHAT" under the figure that it compares.
void print_ratio(double value, std::string_view what);

}  // namespace millrace
