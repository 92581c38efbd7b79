#pragma once

#include <string>
#include <string_view>

namespace millrace {

// Lower-case hex of the right length. A git id names a commit or a blob.
bool is_git_id(std::string_view text);
bool is_sha256(std::string_view text);

// Whether `path` stays within any folder that it is appended to, and is fit to print.
bool is_safe_path(std::string_view path);

// As quote(), for a server's words: all but ASCII is escaped too.
std::string quote_remote(std::string_view text);

// These throw an Error for text that would change the meaning of a URL.
void check_repository_name(std::string_view name);
void check_revision(std::string_view revision);

}  // namespace millrace
