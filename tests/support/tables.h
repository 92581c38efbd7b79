#pragma once

#include <gtest/gtest.h>

#include <span>
#include <vector>

// Rows of floats in the host's memory.
namespace millrace {

using Floats = std::vector<float>;
using Table = std::vector<Floats>;

template <typename Element>
std::vector<Element> slice(const std::vector<Element>& all, size_t first, size_t count) {
  const auto part = std::span(all).subspan(first, count);
  return {part.begin(), part.end()};
}

template <typename Element>
void append(std::vector<Element>& to, const std::vector<Element>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

// Unlike ==, this tells 0 from -0. All NaNs count as one, since their signs follow the order of operands.
// A failure names the first difference.
testing::AssertionResult same_bits(const Table& actual, const Table& expected);
testing::AssertionResult all_within(double tolerance, const Table& actual, const Table& expected);

}  // namespace millrace
