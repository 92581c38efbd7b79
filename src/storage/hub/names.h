// The names and digests that the Hub gives files, and checking a file against its digest.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "storage/hub/repository.h"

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

// Checks a whole file, given in order, against the digest that the Hub lists for it.
class Digester {
 public:
  explicit Digester(const RemoteFile& file);
  Digester(Digester&&) noexcept;
  Digester& operator=(Digester&&) noexcept;
  ~Digester();

  void update(std::span<const std::byte> bytes);
  // Whether the bytes so far are the file. More may follow.
  bool matches();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace millrace
