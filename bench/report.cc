#include <fmt/format.h>

#include <cstdio>

#include "targets.h"

namespace millrace {

void report_ratio(std::string_view what, double ratio, double least) {
  fmt::print("    {:.2f} of {} (target {:.2f}: {})\n", ratio, what, least, ratio >= least ? "met" : "MISSED");
  std::fflush(stdout);
}

}  // namespace millrace
