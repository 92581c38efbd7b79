#pragma once

#include <exception>
#include <optional>
#include <string>
#include <utility>

namespace millrace {

// A failed attempt that another may mend. with_retries() catches it, so it never leaves this layer.
struct RetryableError : std::exception {
  enum class Kind { kUnreachable, kTransient, kRateLimited, kStaleUrl, kIgnoredRange };

  RetryableError(Kind its_kind, std::string its_cause, std::optional<double> asked_seconds = std::nullopt)
      : kind(its_kind), cause(std::move(its_cause)), wait_seconds(asked_seconds) {}
  const char* what() const noexcept override { return cause.c_str(); }

  Kind kind;
  std::string cause;
  std::optional<double> wait_seconds;  // If the server has said how long to wait.
};

}  // namespace millrace
