#pragma once

#include <filesystem>
#include <string_view>

namespace millrace {

// Each prints a table of measured figures against their targets.
void report_cache_targets();
void report_draft_targets(const std::filesystem::path& demo, const std::filesystem::path& prompts);
void report_kernel_targets(size_t threads);
void report_one_row_targets(size_t threads);
void report_scale_targets();
void report_packed_targets(size_t threads);
void report_size_targets(const std::filesystem::path& safetensors, size_t threads);
void report_slice_targets(const std::filesystem::path& slice, size_t threads);

// One line: "  WHAT: RATIO (target LEAST: met)".
void report_ratio(std::string_view what, double ratio, double least);

}  // namespace millrace
