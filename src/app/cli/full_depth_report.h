#pragma once

#include <string>

#include "measure/full_depth.h"

// Each of these says that it is of a synthetic stand-in, since any one may be quoted alone.
namespace millrace {

std::string full_depth_heading(const FullDepthBenchmark& benchmark);
std::string full_depth_text(const FullDepthResult& result);
// One line, which has the heading's facts too.
std::string full_depth_json(const FullDepthBenchmark& benchmark, const FullDepthResult& result);

}  // namespace millrace
