// The model folders that this user's commands have written to, noted in the state folder so that they can be listed.
#pragma once

#include <filesystem>
#include <vector>

namespace millrace {

// A failure is ignored, since the user can still name the folder.
void note_root(const std::filesystem::path& root);
void forget_root(const std::filesystem::path& root);
// Some may be gone.
std::vector<std::filesystem::path> known_roots();

}  // namespace millrace
