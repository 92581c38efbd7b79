#include "compute/hosts/share_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/random.h"

namespace millrace {
namespace {

// Measured rates vary from one set-up to the next.
constexpr double kNearEnough = 0.7;

}  // namespace

double usual_copies(size_t hosts) { return std::min(1 + static_cast<double>(hosts) / 4, 2.0); }

std::vector<double> divide_shares(std::span<const HostRoom> hosts, double copies) {
  const auto shares_at = [&](double share_per_rate) {
    std::vector<double> shares;
    for (const HostRoom& host : hosts)
      shares.push_back(std::min({share_per_rate * host.bytes_per_second, host.is_whole ? 1 : host.most_share, 1.0}));
    return shares;
  };
  double low = 0;
  double high = 1 / std::ranges::min(hosts, {}, &HostRoom::bytes_per_second).bytes_per_second;
  for (size_t step = 0; step < 64; ++step) {
    const std::vector<double> shares = shares_at((low + high) / 2);
    (std::accumulate(shares.begin(), shares.end(), 0.0) < copies ? low : high) = (low + high) / 2;
  }
  std::vector<double> shares = shares_at(high);
  for (size_t host = 0; host < hosts.size(); ++host) shares[host] = hosts[host].is_whole ? 1 : shares[host];
  return shares;
}

void fill_shares(std::span<const double> shares, uint64_t layer, std::vector<std::vector<Possession>>& held) {
  const size_t experts = held[0].size();
  std::vector<size_t> homes(experts);
  std::vector<double> lacking;
  for (size_t host = 0; host < held.size(); ++host) {
    const double wanted = shares[host] * static_cast<double>(experts);
    double count = 0;
    for (size_t expert = 0; expert < experts; ++expert) {
      if (held[host][expert] == Possession::kNone) continue;
      ++homes[expert];
      ++count;
    }
    lacking.push_back(wanted - count);
  }
  const bool was_covered = std::ranges::count(homes, 0) == 0;
  Random random(layer);
  const auto add = [&](size_t host, size_t expert) {
    held[host][expert] = Possession::kOnDisk;
    ++homes[expert];
    --lacking[host];
  };
  const auto part_lacking = [&](size_t host) {
    return shares[host] > 0 ? lacking[host] / (shares[host] * static_cast<double>(experts)) : -HUGE_VAL;
  };
  std::vector<size_t> hosts(held.size());
  std::iota(hosts.begin(), hosts.end(), 0);
  if (was_covered) std::erase_if(hosts, [&](size_t host) { return part_lacking(host) < 1 - kNearEnough; });

  // In turns and at random, so that every pair of hosts has experts in common, and can pass work between them.
  std::vector<size_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  while (!hosts.empty()) {
    const size_t host = std::ranges::max(hosts, {}, part_lacking);
    for (size_t index = experts; index > 1; --index) std::swap(order[index - 1], order[random.below(index)]);
    const size_t expert = std::ranges::min(
        order, {}, [&](size_t number) { return held[host][number] == Possession::kNone ? homes[number] : SIZE_MAX; });
    const bool takes_it = held[host][expert] == Possession::kNone && (homes[expert] == 0 || lacking[host] > 1 + 1e-6);
    takes_it ? add(host, expert) : static_cast<void>(std::erase(hosts, host));
  }
}

}  // namespace millrace
