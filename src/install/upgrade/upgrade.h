// Upgrading a checkout: pull, build beside the old program, and replace it.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "base/cancellation.h"

namespace millrace {

// Fast-forwards the checkout that `program` was built from, and replaces the build folder's millrace in one step, once
// a new one is built and starts. A program outside its build folder is an Error that says how to upgrade it.
void upgrade(const std::filesystem::path& program, size_t jobs, const Cancellation& cancellation,
             const std::function<void(const std::string& line)>& note);

}  // namespace millrace
