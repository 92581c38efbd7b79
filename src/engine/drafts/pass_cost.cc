#include "engine/drafts/pass_cost.h"

#include "base/units.h"

namespace millrace {
namespace {

// All are shares of a pass's time.
constexpr double kTimeNoise = 0.08;
constexpr double kTimeDrift = 0.02;
constexpr double kRowDrift = 0.002;

constexpr double kMissNoise = 0.08;
constexpr double kMissDrift = 0.03;
constexpr double kSpreadLearningRate = 0.25;
// In standard deviations.
constexpr double kOptimism = 0.25;

// The second lets the further rows' experts be cached less often than the first row's.
DriftingFit<2>::Vector miss_terms(double distinct) { return {distinct, distinct - 1}; }

DriftingFit<4>::Vector time_terms(size_t rows, double distinct, double missed) {
  return {1, missed, distinct - 1, static_cast<double>(rows - 1)};
}

}  // namespace

double distinct_experts(const MoeConfig& moe, size_t rows, double spread) {
  const double chosen = ratio(moe.experts_per_token, moe.experts);
  return (1 - std::pow(1 - chosen, std::pow(rows, spread))) / chosen;
}

PassCost::PassCost(const ModelConfig& config)
    : moe_(config.moe), experts_per_row_(config.routed_layers() * config.moe.experts_per_token) {}

std::vector<double> PassCost::predict(size_t most_rows) const {
  std::vector<double> predicted;
  DriftingFit<4>::Vector one_row{};
  for (size_t rows = 1; rows <= most_rows; ++rows) {
    const double distinct = distinct_experts(moe_, rows, spread_);
    const auto terms = time_terms(rows, distinct, std::clamp(missed_->predict(miss_terms(distinct)), 0.0, distinct));
    if (rows == 1) one_row = terms;
    DriftingFit<4>::Vector added{};
    std::transform(terms.begin(), terms.end(), one_row.begin(), added.begin(), std::minus());
    // Whatever the fit says, no pass is free and no row either.
    const double least = rows == 1 ? usual_seconds_ / 100 : predicted.back() * 1.001;
    predicted.push_back(std::max(seconds_->predict(terms) - kOptimism * seconds_->doubt(added), least));
  }
  return predicted;
}

void PassCost::observe_prompt(size_t rows, const ReadCounters& reads) {
  const double chosen = ratio(moe_.experts_per_token, moe_.experts);
  const double touched = chosen * ratio(reads.experts_needed, experts_per_row_);
  // A count near all the experts says nothing of a few rows.
  if (rows < 2 || touched <= 0 || touched > 0.9) return;
  const double spread = std::log(std::log1p(-touched) / std::log1p(-chosen)) / std::log(rows);
  spread_ += kSpreadLearningRate * (std::clamp(spread, 0.0, 1.0) - spread_);
}

// The drives' busy time is taken for the price of the misses, and further rows for a small part of the rest.
void PassCost::start(double seconds, double missed, const ReadCounters& reads) {
  double busy_seconds = 0;
  for (const DriveCounters& drive : reads.drives) busy_seconds = std::max(busy_seconds, drive.busy_seconds);
  const double miss_seconds = std::min(busy_seconds, seconds) *
                              ratio(reads.expert_bytes_read, reads.expert_bytes_read + reads.trunk_bytes_read);
  const double rest = seconds - miss_seconds;
  usual_seconds_ = seconds;
  missed_.emplace(DriftingFit<2>({missed, 0}, {kMissNoise, 0.2}));
  seconds_.emplace(DriftingFit<4>({rest, ratio(miss_seconds, missed), 0.15 * rest, 0.04 * rest},
                                  {0.3 * seconds, 0.3 * seconds, 0.2 * seconds, 0.03 * seconds}));
}

void PassCost::observe(size_t rows, double seconds, const ReadCounters& reads) {
  observe_prompt(rows, reads);
  const double distinct = std::max(ratio(reads.experts_needed, experts_per_row_), 1.0);
  const double missed = ratio(reads.experts_needed - reads.cache_hits, experts_per_row_);
  if (seconds <= 0 || (!is_known() && rows > 1)) return;
  if (!is_known()) start(seconds, missed, reads);

  usual_seconds_ += 0.2 * (seconds / distinct - usual_seconds_);
  const double drift = kTimeDrift * usual_seconds_;
  missed_->drift({kMissDrift, kMissDrift / 4});
  missed_->observe(miss_terms(distinct), missed, kMissNoise * distinct);
  seconds_->drift({drift, drift, drift / 2, kRowDrift * usual_seconds_});
  seconds_->observe(time_terms(rows, distinct, missed), seconds, kTimeNoise * seconds);
}

}  // namespace millrace
