// The results of `millrace benchmark`, as text and as one line of JSON.
#pragma once

#include <string>

#include "measure/full_depth.h"

namespace millrace {

std::string benchmark_text(const BenchmarkOptions& options, const BenchmarkResult& result);
std::string benchmark_json(const BenchmarkOptions& options, const BenchmarkResult& result);

// Each of these says that it is of a synthetic stand-in, since any one may be quoted alone.
std::string full_depth_heading(const FullDepthBenchmark& benchmark);
std::string full_depth_text(const FullDepthResult& result);
// It has the heading's facts too.
std::string full_depth_json(const FullDepthBenchmark& benchmark, const FullDepthResult& result);

}  // namespace millrace
