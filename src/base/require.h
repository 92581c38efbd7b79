#pragma once

namespace millrace {

// Throws std::logic_error when a caller breaks a contract. Active in every build.
void require(bool holds, const char* invariant);

}  // namespace millrace
