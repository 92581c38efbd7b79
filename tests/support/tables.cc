#include "support/tables.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

namespace millrace {
namespace {

template <typename Agree>
testing::AssertionResult compare(const Table& actual, const Table& expected, Agree agree) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << fmt::format("{} rows, not {}", actual.size(), expected.size());
  }
  for (size_t row = 0; row < actual.size(); ++row) {
    if (actual[row].size() != expected[row].size()) {
      return testing::AssertionFailure() << fmt::format("row {} has another width", row);
    }
    for (size_t column = 0; column < actual[row].size(); ++column) {
      if (agree(actual[row][column], expected[row][column])) continue;
      return testing::AssertionFailure() << fmt::format("row {}, column {} is {}, not {}", row, column,
                                                        actual[row][column], expected[row][column]);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace

testing::AssertionResult same_bits(const Table& actual, const Table& expected) {
  return compare(actual, expected, [](float left, float right) {
    return std::bit_cast<uint32_t>(left) == std::bit_cast<uint32_t>(right) || (std::isnan(left) && std::isnan(right));
  });
}

testing::AssertionResult all_within(double tolerance, const Table& actual, const Table& expected) {
  return compare(actual, expected, [&](float left, float right) { return std::abs(left - right) <= tolerance; });
}

}  // namespace millrace
