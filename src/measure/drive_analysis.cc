#include "measure/drive_analysis.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "measure/floor.h"
#include "storage/checkpoint/layout.h"

namespace millrace {
namespace {

// A smallest set of drives, itself among them, in whose company `slowed` stays below `limit_rate`. Leaving drives out
// one by one also finds a link that has room for any two of them, which trials of pairs would miss.
std::vector<size_t> find_rivals(size_t slowed, double limit_rate, size_t drives, const JointTrial& trial) {
  std::vector<size_t> company = {slowed};
  for (size_t other = 0; other < drives; ++other) {
    if (other != slowed) company.push_back(other);
  }
  for (size_t other = 0; other < drives; ++other) {
    if (other == slowed) continue;
    std::vector<size_t> fewer = company;
    std::erase(fewer, other);
    if (trial(fewer).front() < limit_rate) company = fewer;
  }
  return company;
}

}  // namespace

std::vector<SharedLink> find_shared_links(std::span<const double> alone_rates, std::span<const double> together_rates,
                                          const JointTrial& trial) {
  require(alone_rates.size() == together_rates.size(), "each drive has both rates");
  const size_t drives = alone_rates.size();
  std::vector<size_t> group_of(drives);
  std::iota(group_of.begin(), group_of.end(), 0);
  for (size_t drive = 0; drive < drives; ++drive) {
    const double limit_rate = kClearlySlower * alone_rates[drive];
    if (together_rates[drive] >= limit_rate || std::ranges::count(group_of, group_of[drive]) > 1) continue;
    for (const size_t rival : find_rivals(drive, limit_rate, drives, trial)) {
      std::ranges::replace(group_of, size_t{group_of[rival]}, size_t{group_of[drive]});
    }
  }

  std::vector<SharedLink> links;
  for (size_t group = 0; group < drives; ++group) {
    SharedLink link;
    for (size_t drive = 0; drive < drives; ++drive) {
      if (group_of[drive] == group) link.drives.push_back(drive);
    }
    if (link.drives.size() < 2) continue;
    // Fresh trials, back to back, so that one disturbed trial or a drive that has since grown hot is not called a link.
    const std::vector<double> joint_rates = trial(link.drives);
    bool confirmed = false;
    for (size_t member = 0; member < link.drives.size(); ++member) {
      const double alone_rate = trial({link.drives[member]}).front();
      link.alone_rate += alone_rate;
      confirmed = confirmed || joint_rates[member] < kClearlySlower * alone_rate;
    }
    link.together_rate = sum_of(joint_rates);
    if (confirmed) links.push_back(link);
  }
  return links;
}

DriveLimits drive_limits(const ModelConfig& config, double rate) {
  const uint64_t one_expert_a_layer_bytes = config.routed_layers() * expert_layout(config.moe).size_bytes;
  const uint64_t token_bytes = config.moe.experts_per_token * one_expert_a_layer_bytes;
  const uint64_t prompt_bytes = config.moe.experts * one_expert_a_layer_bytes;
  return {token_bytes, prompt_bytes, rate / static_cast<double>(token_bytes), static_cast<double>(prompt_bytes) / rate};
}

}  // namespace millrace
