#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace millrace {

// Physical cores that this process may use, within its container's quota. At least 1.
size_t usable_cores();

// What this process can still take without paging, within its container's limit.
uint64_t available_memory_bytes();

uint64_t peak_resident_bytes();

// An empty variable counts as unset.
std::optional<std::string> environment_variable(const char* name);

// Where Millrace keeps this user's data. It may not exist yet.
std::filesystem::path user_data_folder();
// The same for what Millrace notes by itself. An Error if the user has no home.
std::filesystem::path user_state_folder();

}  // namespace millrace
