#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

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

}  // namespace millrace
