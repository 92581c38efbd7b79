#pragma once

#include <filesystem>
#include <string>

#include "base/cancellation.h"

namespace millrace {

// Short names of commits. They are equal if there was nothing new.
struct CheckoutMove {
  std::string from;
  std::string to;
};

// Fetches the branch's upstream and moves to it. Whatever would need more than that is an Error, and changes no file.
// Files that Git does not track, such as a model's, are neither an obstacle nor ever overwritten.
CheckoutMove fast_forward(const std::filesystem::path& checkout, const Cancellation& cancellation);

}  // namespace millrace
