#pragma once

#include <string_view>

namespace millrace {

// Lower-case hex of the right length. A git id names a commit or a blob.
bool is_git_id(std::string_view text);
bool is_sha256(std::string_view text);

// Whether `path` stays within any folder that it is appended to, and is fit to print.
bool is_safe_path(std::string_view path);

// These throw an Error for text that would change the meaning of a URL.
void check_repository_name(std::string_view name);
void check_revision(std::string_view revision);

}  // namespace millrace
