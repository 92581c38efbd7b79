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
// glibc would keep it for this process.
void give_back_freed_memory();

// From the system's source, which nobody can predict.
uint64_t random_bits();
int64_t unix_seconds();

// For a thread that does a moment's work whenever a read ends. It would otherwise wait for a millisecond or more behind
// the threads that compute. This is advice, and only a thread's first call costs anything.
void ask_for_prompt_wake_ups();

// An empty variable counts as unset.
std::optional<std::string> environment_variable(const char* name);

// Where Millrace keeps this user's data. It may not exist yet.
std::filesystem::path user_data_folder();
// The same for what Millrace notes by itself. An Error if the user has no home.
std::filesystem::path user_state_folder();
// The file of options that every command reads. It may not exist. Nothing if the user has no home.
std::optional<std::filesystem::path> user_config_file();
// As a shell reads a path that begins with "~/".
std::string with_home_expanded(const std::string& path);

// Linux limits a container or a service through control groups. The limits of this process's group and of every group
// above it all apply, in both versions of the interface. `root` is the folder that holds proc and sys.
//
// What the groups may still take before they are throttled or killed.
std::optional<uint64_t> control_group_room_bytes(const std::filesystem::path& root = "/");

// Rounded up.
std::optional<uint64_t> control_group_cores(const std::filesystem::path& root = "/");

// The first number in one of the kernel's files, or the one after the word `key`. -1 stands for none.
std::optional<uint64_t> number_in_file(const std::filesystem::path& path, std::string_view key = {});

}  // namespace millrace
