#pragma once

#include <fmt/format.h>

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "base/require.h"

namespace millrace {

// A failure that the user can act on. The message is one line: the cause, then the remedy after a semicolon.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

// An Error's message, if `error` is the standard library's report that the system refused memory or a thread.
std::optional<std::string> describe_shortage(const std::exception& error);

// The two parts of an Error's message.
std::string cause_of(std::string_view message);
std::string remedy_of(std::string_view message);

// Outside text for a message: in single quotes, with control characters escaped and a long middle left out.
std::string quote(std::string_view text);
std::string quote_path(const std::filesystem::path& path);
// For a printed command that is to be pasted into a shell.
std::string shell_word(std::string_view text);

std::string describe_errno(int code);

}  // namespace millrace
