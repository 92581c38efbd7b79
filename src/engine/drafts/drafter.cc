#include "engine/drafts/drafter.h"

#include <algorithm>

namespace millrace {
namespace {

// A longer match says little more, and the limit keeps the search linear.
constexpr size_t kLongestMatch = 64;

// The longer a copy has held, the likelier it goes on.
double confidence_after(size_t matched) {
  constexpr std::array kShortMatches = {0.2, 0.4, 0.55, 0.7};
  return matched <= kShortMatches.size() ? kShortMatches[matched - 1] : 1 - 1.2 / static_cast<double>(matched);
}

}  // namespace

Proposal CopyDrafter::propose(const DraftQuery& query) {
  const std::span<const TokenId> history = query.history;
  size_t matched = 0;
  size_t source = 0;
  for (size_t end = history.size() - 1; end > 0 && matched < kLongestMatch; --end) {
    size_t length = 0;
    while (length < std::min(end, kLongestMatch) && history[end - 1 - length] == history[history.size() - 1 - length])
      ++length;
    if (length > matched) {
      matched = length;
      source = end;
    }
  }
  Proposal proposal;
  for (size_t index = 0; matched > 0 && index < query.most_tokens; ++index) {
    // A copy that reaches the end goes on into itself, as a repeating pattern does.
    proposal.push_back({history[source + index % (history.size() - source)], confidence_after(matched + index)});
  }
  return proposal;
}

namespace {

// A drafter's own confidence counts as this many trials, until its record differs from that by more than chance
// explains.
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
