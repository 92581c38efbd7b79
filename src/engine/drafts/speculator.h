// Deciding how many drafted tokens are worth checking in a pass.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numeric>
#include <optional>

#include "base/progress.h"
#include "base/stopwatch.h"
#include "compute/executor/division.h"
#include "engine/drafts/drafter.h"
#include "storage/checkpoint/config.h"
#include "storage/reading/read_counters.h"

namespace millrace {

// A linear fit whose coefficients may wander: a Kalman filter.
template <size_t kTerms>
class DriftingFit {
 public:
  using Vector = std::array<double, kTerms>;

  // `doubts` are the first coefficients' standard deviations.
  DriftingFit(const Vector& coefficients, const Vector& doubts) : coefficients_(coefficients) { drift(doubts); }

  double predict(const Vector& terms) const { return dot(coefficients_, terms); }
  // The standard deviation of predict().
  double doubt(const Vector& terms) const { return std::sqrt(std::max(dot(terms, covariance_with(terms)), 0.0)); }

  void drift(const Vector& deviations) {
    for (size_t term = 0; term < kTerms; ++term) covariance_[term][term] += deviations[term] * deviations[term];
  }

  // A value far from the prediction counts as one that is merely surprising, so one stall misleads little.
  void observe(const Vector& terms, double value, double noise) {
    const Vector lean = covariance_with(terms);
    const double variance = dot(terms, lean) + noise * noise;
    const double error = std::clamp(value - predict(terms), -3 * std::sqrt(variance), 3 * std::sqrt(variance));
    for (size_t row = 0; row < kTerms; ++row) {
      coefficients_[row] += lean[row] * error / variance;
      for (size_t column = 0; column < kTerms; ++column)
        covariance_[row][column] -= lean[row] * lean[column] / variance;
    }
  }

 private:
  static double dot(const Vector& left, const Vector& right) {
    return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
  }

  Vector covariance_with(const Vector& terms) const {
    Vector product{};
    for (size_t row = 0; row < kTerms; ++row) product[row] = dot(covariance_[row], terms);
    return product;
  }

  Vector coefficients_;
  std::array<Vector, kTerms> covariance_{};
};

// The rows of other sequences in a pass.
struct Company {
  size_t rows = 0;
  double independent_rows = 0;  // As many of those would need as many experts.
  double tokens = 0;            // What those that decode are expected to yield.
};

// Learns what a pass takes at each width: its experts, the share of those that no cache holds, and
// the time for each of these and for each row.
class PassCost {
 public:
  explicit PassCost(const ModelConfig& config);

  // False until a pass without drafts has been observed.
  bool is_known() const { return seconds_.has_value(); }
  // For a sequence of 1 to `most_rows` rows. Widths that it has not seen lately come out cheap, so that they get tried.
  std::vector<double> predict(size_t most_rows, const Company& company = {}) const;
  double independent_rows(size_t consecutive_rows) const { return std::pow(consecutive_rows, spread_); }

  void observe_prompt(size_t rows, const ReadCounters& reads);
  void observe(size_t rows, double seconds, const ReadCounters& reads, size_t sequences = 1);

 private:
  void start(size_t rows, double distinct, double seconds, double missed, const ReadCounters& reads);

  MoeConfig moe_;
  size_t experts_per_row_;  // In all layers.
  double spread_ = kReleasedRouteSpread;
  double usual_seconds_ = 0;
  // Both count experts in units of one position's.
  std::optional<DriftingFit<2>> missed_;
  std::optional<DriftingFit<4>> seconds_;
};

// Picks the drafter and the width that promise the most tokens a second, down to none.
class Speculator {
 public:
  // A proposal that the text has neither refuted nor passed. Each is scored, also if no pass checked it, so the
  // speculator notices at no cost when drafting would pay again.
  struct OpenGuess {
    size_t drafter = 0;
    Proposal proposal;
    size_t next = 0;
  };
  using OpenGuesses = std::vector<OpenGuess>;  // Of one text.

  // Tests give a `clock` of their own.
  Speculator(const ModelConfig& config, Notice notice, std::function<double()> clock = now_seconds);

  // They are asked in this order, so the cheapest come first.
  void add(std::unique_ptr<Drafter> drafter);
  std::vector<std::unique_ptr<Drafter>> take_drafters();
  std::vector<std::string> names() const;
  PassCost& cost() { return cost_; }

  // The tokens for the next pass to check. None is a token that `ends_text`, since a row for it would yield nothing.
  // With `width`, the likeliest proposal is cut to that many, whatever they cost. The drafts, and the tokens that they
  // promise, are added to `company`, for the sequence that chooses next.
  std::vector<TokenId> choose(const DraftQuery& query, std::optional<size_t> width,
                              const std::function<bool(TokenId)>& ends_text, OpenGuesses& guesses, Company& company);
  // For each token that K3 adds to the text.
  void score(TokenId token, OpenGuesses& guesses);
  void follow(std::span<const SequenceRows> parts, const LayerReport& report);

 private:
  struct Candidate {
    std::unique_ptr<Drafter> drafter;
    bool has_failed = false;
    Acceptance acceptance;
    // Recent means for a proposal: what it took, and what it promised to save.
    double seconds = 0;
    double saved_seconds = 0;
    size_t proposals = 0;
    double last_asked_seconds = 0;
  };

  bool is_worth_asking(const Candidate& candidate) const;
  Proposal ask(Candidate& candidate, const DraftQuery& query);

  size_t vocab_size_;
  Notice notice_;
  std::function<double()> clock_;
  PassCost cost_;
  std::vector<Candidate> candidates_;
};

}  // namespace millrace
