#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

// The limits that Linux puts on a container or a service. Those of this process's control group and of every group
// above it all apply, in both versions of the interface. `root` is the folder that holds proc and sys.
namespace millrace {

// What the groups may still take before they are throttled or killed.
std::optional<uint64_t> control_group_room_bytes(const std::filesystem::path& root = "/");

// Rounded up.
std::optional<uint64_t> control_group_cores(const std::filesystem::path& root = "/");

// The first number in one of the kernel's files, or the one after the word `key`. -1 stands for none.
std::optional<uint64_t> number_in_file(const std::filesystem::path& path, std::string_view key = {});

}  // namespace millrace
