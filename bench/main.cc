// Measures the CPU path against its targets.
// Usage: millrace-targets [kernels | one-row | packed | sizes FILE | cache | scales | slice DIR | drafts DIR
// PROMPTS]...
#include <cstdio>
#include <vector>

#include "base/error.h"
#include "base/system.h"
#include "targets.h"

int main(int argc, char** argv) {
  using namespace millrace;
  try {
    const std::vector<std::string_view> words(argv + 1, argv + argc);
    constexpr std::string_view kChoices =
        "'kernels', 'one-row', 'packed', 'sizes FILE', 'cache', 'scales', 'slice DIR' and 'drafts DIR PROMPTS'";
    if (words.empty()) fail("nothing to measure; give any of {}", kChoices);
    for (size_t index = 0; index < words.size(); ++index) {
      if (words[index] == "kernels") {
        report_kernel_targets(usable_cores());
        report_packed_targets(usable_cores());
      } else if (words[index] == "one-row") {
        report_one_row_targets(usable_cores());
      } else if (words[index] == "packed") {
        report_packed_targets(usable_cores());
      } else if (words[index] == "sizes" && index + 1 < words.size()) {
        report_size_targets(words[++index], usable_cores());
      } else if (words[index] == "cache") {
        report_cache_targets();
      } else if (words[index] == "scales") {
        report_scale_targets();
      } else if (words[index] == "slice" && index + 1 < words.size()) {
        report_slice_targets(words[++index], usable_cores());
      } else if (words[index] == "drafts" && index + 2 < words.size()) {
        report_draft_targets(words[index + 1], words[index + 2]);
        index += 2;
      } else {
        fail("unknown argument {}; give any of {}", quote(words[index]), kChoices);
      }
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "millrace-targets: %s\n", error.what());
    return 1;
  }
  return 0;
}
