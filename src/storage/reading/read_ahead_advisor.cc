#include "storage/reading/read_ahead_advisor.h"

#include <algorithm>

namespace millrace {
namespace {

// The starting point is what others report of K3, and weighs as much as a few rows.
constexpr double kFirstRankPrecision = 0.88;
constexpr double kLastRankPrecision = 0.3;
constexpr double kPriorRows = 4;
// Older rows fade, so that the figures follow the text.
constexpr double kMaxEvidenceRows = 64;

}  // namespace

ReadAheadAdvisor::ReadAheadAdvisor(const ModelConfig& config)
    : experts_(config.moe.experts), ranks_(config.moe.experts_per_token), evidence_(config.layers(), kPriorRows) {
  for (size_t index = 0; index < config.layers() * ranks_; ++index) {
    const double depth = static_cast<double>(index % ranks_) / static_cast<double>(ranks_);
    precision_.push_back(kFirstRankPrecision + depth * (kLastRankPrecision - kFirstRankPrecision));
  }
}

std::vector<Guess> ReadAheadAdvisor::advise(size_t layer, std::span<const uint32_t> predicted) {
  predicted_layer_ = layer;
  predicted_.assign(predicted.begin(), predicted.end());
  // An expert goes unneeded only if every row that predicted it was wrong.
  std::vector<double> unneeded(experts_, 1);
  for (size_t index = 0; index < predicted.size(); ++index)
    unneeded[predicted[index]] *= 1 - precision_[layer * ranks_ + index % ranks_];
  std::vector<Guess> guesses;
  for (const uint32_t expert : predicted) {
    if (unneeded[expert] < 1) guesses.push_back({expert, 1 - unneeded[expert]});
    unneeded[expert] = 1;
  }
  std::stable_sort(guesses.begin(), guesses.end(),
                   [](const Guess& left, const Guess& right) { return left.chance > right.chance; });
  return guesses;
}

void ReadAheadAdvisor::learn(size_t layer, std::span<const uint32_t> chosen) {
  if (predicted_layer_ != layer || predicted_.size() != chosen.size()) return;
  predicted_layer_.reset();
  for (size_t first = 0; first < chosen.size(); first += ranks_) {
    const std::span<const uint32_t> row = chosen.subspan(first, ranks_);
    evidence_[layer] = std::min(evidence_[layer] + 1, kMaxEvidenceRows);
    for (size_t rank = 0; rank < ranks_; ++rank) {
      const double right = std::find(row.begin(), row.end(), predicted_[first + rank]) != row.end() ? 1 : 0;
      double& precision = precision_[layer * ranks_ + rank];
      precision += (right - precision) / evidence_[layer];
    }
  }
}

}  // namespace millrace
