// The expert cache's hit rates on generated routes, beside those of LRU and of the best possible policy.
#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/stopwatch.h"
#include "benchmarks.h"
#include "cache_study.h"
#include "route_figures.h"

namespace millrace {
namespace {

constexpr uint64_t kSeed = 1;
constexpr size_t kDecodeTokens = 512;
constexpr size_t kMixedRequests = 4;
constexpr size_t kEarlierTokens = 2048;
constexpr uint64_t kGigabyte = 1'000'000'000;
constexpr uint64_t kLeastGigabytes = 8;
constexpr uint64_t kMostGigabytes = 128;

void print_row(uint64_t gigabytes, size_t slots, std::initializer_list<double> rates) {
  fmt::print("{:6} {:6}", gigabytes, slots);
  for (const double rate : rates) fmt::print(" {:10.2f}", 100 * rate);
  fmt::print("\n");
}

void print_heading(std::initializer_list<std::string_view> columns) {
  fmt::print("{:>6} {:>6}", "GB", "slots");
  for (const std::string_view column : columns) fmt::print(" {:>10}", column);
  fmt::print("\n");
}

void report_fit(const ModelConfig& config) {
  fmt::print("Generated routes against the published figures\n");
  for (const RouteFigure& figure : measure_route_figures(config, kSeed)) {
    fmt::print("  {:44} {:6.3g} for {:6.3g} {:+6.1f}%{}\n", figure.name, figure.generated, figure.published,
               100 * figure.relative_error(), figure.is_followed ? "" : "  not fitted");
  }
}

// charts.py finds this table by its heading.
void report_decode(const RouteTrace& trace) {
  fmt::print("\nDecode on generated routes: % of experts found in the cache, over {} tokens from empty\n",
             kDecodeTokens);
  print_heading({"millrace", "lru", "layer_lru", "optimum"});
  const UsageCounts none(trace.config);
  double least_lead = std::numeric_limits<double>::infinity();
  for (uint64_t gigabytes = kLeastGigabytes; gigabytes <= kMostGigabytes; ++gigabytes) {
    const size_t slots = slots_in(trace.config, gigabytes * kGigabyte);
    const double ours = replay_policy(trace, slots, none).all;
    const double lru = replay_lru(trace, slots).all;
    const double layer_lru = replay_layer_lru(trace, slots).all;
    print_row(gigabytes, slots, {ours, lru, layer_lru, replay_optimum(trace, slots).all});
    least_lead = std::min(least_lead, ours - std::max(lru, layer_lru));
  }
  fmt::print("The least lead over the better LRU is {:.2f} points\n", 100 * least_lead);
}

void report_mixed(const ModelConfig& config) {
  const RouteTrace trace = mixed_trace(config, kSeed, kMixedRequests);
  fmt::print("\nWith prompts and 64-row passes, on generated routes: % found in all passes, then in one-row passes\n");
  print_heading({"millrace", "lru", "layer_lru", "optimum", "millrace", "lru", "layer_lru"});
  for (uint64_t gigabytes = kLeastGigabytes; gigabytes <= kMostGigabytes; gigabytes += kLeastGigabytes) {
    const size_t slots = slots_in(config, gigabytes * kGigabyte);
    const HitRates ours = replay_policy(trace, slots, UsageCounts(config));
    const HitRates lru = replay_lru(trace, slots);
    const HitRates layer_lru = replay_layer_lru(trace, slots);
    print_row(gigabytes, slots,
              {ours.all, lru.all, layer_lru.all, replay_optimum(trace, slots).all, ours.one_row, lru.one_row,
               layer_lru.one_row});
  }
}

void report_earlier_runs(const RouteTrace& trace) {
  const ModelConfig& config = trace.config;
  fmt::print("\nThe same decode with counts of {} earlier tokens: none, another text's, another model's\n",
             kEarlierTokens);
  print_heading({"none", "text", "model"});
  const UsageCounts text = usage_of(decode_trace(config, kSeed, kEarlierTokens, RouteGenerator::kTextPositions));
  const UsageCounts model = usage_of(decode_trace(config, kSeed + 1, kEarlierTokens));
  for (uint64_t gigabytes = kLeastGigabytes; gigabytes <= kMostGigabytes; gigabytes *= 2) {
    const size_t slots = slots_in(config, gigabytes * kGigabyte);
    print_row(gigabytes, slots,
              {replay_policy(trace, slots, UsageCounts(config)).all, replay_policy(trace, slots, text).all,
               replay_policy(trace, slots, model).all});
  }
}

void report_cost(const RouteTrace& trace) {
  const Stopwatch stopwatch;
  replay_policy(trace, slots_in(trace.config, kMostGigabytes * kGigabyte), UsageCounts(trace.config));
  fmt::print("\nThe policy takes {:.1f} microseconds for a layer of a token at {} GB\n",
             1e6 * stopwatch.seconds() / static_cast<double>(trace.turns.size()), kMostGigabytes);
}

}  // namespace

void report_cache() {
  const ModelConfig config = released_config();
  report_fit(config);
  const RouteTrace decode = decode_trace(config, kSeed, kDecodeTokens);
  report_decode(decode);
  report_mixed(config);
  report_earlier_runs(decode);
  report_cost(decode);
}

}  // namespace millrace
