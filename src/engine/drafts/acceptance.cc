#include "engine/drafts/acceptance.h"

#include <algorithm>

namespace millrace {
namespace {

// The drafter's own word counts as this many trials, until its record is further off than luck explains.
constexpr double kTrustTrials = 12;
constexpr double kMemory = 0.97;
constexpr double kMostChance = 0.999;

}  // namespace

size_t Acceptance::bin_of(double confidence) {
  return static_cast<size_t>(std::upper_bound(kBinEdges.begin(), kBinEdges.end(), confidence) - kBinEdges.begin());
}

double Acceptance::chance(double confidence) const {
  const Tally& tally = tallies_[bin_of(confidence)];
  const double trust = kTrustTrials / (1 + tally.surprise * tally.surprise / (tally.trials + 4));
  return std::clamp(confidence + tally.surprise / (tally.trials + trust), 0.0, kMostChance);
}

void Acceptance::record(double confidence, bool was_right) {
  Tally& tally = tallies_[bin_of(confidence)];
  ++tally.trials;
  tally.surprise += (was_right ? 1 : 0) - confidence;
}

void Acceptance::age() {
  for (Tally& tally : tallies_) tally = {tally.trials * kMemory, tally.surprise * kMemory};
}

}  // namespace millrace
