#pragma once

#include <optional>

#include "engine/drafts/drifting_fit.h"
#include "storage/checkpoint/config.h"
#include "storage/reading/read_counters.h"

namespace millrace {

// The experts that `rows` consecutive positions need, in units of one position's. They route as rows^spread
// independent ones would.
double distinct_experts(const MoeConfig& moe, size_t rows, double spread);

// Fits the published counts from 2 to 1,533 positions.
inline constexpr double kReleasedRouteSpread = 0.74;

// Learns what a pass over one sequence takes at each width: its experts, the share of those that no cache holds, and
// the time for each of these and for each row.
class PassCost {
 public:
  explicit PassCost(const ModelConfig& config);

  // Only a pass of one row starts it.
  bool is_known() const { return seconds_.has_value(); }
  // For passes of 1 to `most_rows` rows. Widths that it has not seen lately come out cheap, so that they get tried.
  std::vector<double> predict(size_t most_rows) const;

  void observe_prompt(size_t rows, const ReadCounters& reads);
  void observe(size_t rows, double seconds, const ReadCounters& reads);

 private:
  void start(double seconds, double missed, const ReadCounters& reads);

  MoeConfig moe_;
  size_t experts_per_row_;  // In all layers.
  double spread_ = kReleasedRouteSpread;
  double usual_seconds_ = 0;
  // Both count experts in units of one position's.
  std::optional<DriftingFit<2>> missed_;
  std::optional<DriftingFit<4>> seconds_;
};

}  // namespace millrace
