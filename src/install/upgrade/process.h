#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace millrace {

// A program, looked up on PATH, and its arguments. No shell reads them.
using ProgramCall = std::vector<std::string>;

enum class OnCtrlC : uint8_t { kStop, kFinish };

// Whether the program succeeded. All that it prints goes to standard error. One that cannot start is an Error.
bool run_program(const ProgramCall& call, OnCtrlC on_ctrl_c = OnCtrlC::kStop);

// The first line that the program prints, cut at 64 KiB, or nothing if it fails. Its standard error is dropped.
std::optional<std::string> first_line_of(const ProgramCall& call);

}  // namespace millrace
