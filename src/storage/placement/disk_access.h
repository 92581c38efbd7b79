#pragma once

#include <filesystem>

#include "base/file.h"

namespace millrace {

// Every change that `place` and `index` make to a file system, and what they ask about its space, so that tests can
// make any of it fail. Failures are Errors. A change of a name is durable when it returns.
class DiskAccess {
 public:
  virtual ~DiskAccess() = default;

  virtual uint64_t device(const std::filesystem::path& path);
  virtual uint64_t free_bytes(const std::filesystem::path& folder);

  virtual void create_folder(const std::filesystem::path& path);
  // As File::create and File::open_for_update.
  virtual File create(const std::filesystem::path& path);
  virtual File open_for_update(const std::filesystem::path& path);
  virtual void rename(const std::filesystem::path& from, const std::filesystem::path& to);
  // A file, a link or an empty folder. One that is absent is fine.
  virtual void remove(const std::filesystem::path& path);

  // Thread-safe.
  virtual void write(const File& file, uint64_t offset, std::span<const std::byte> bytes);
  virtual void sync(const File& file);
  // Growing takes the space at once, where the file system can.
  virtual void resize(const File& file, uint64_t size_bytes);
  // Gives a part of a file back. False if the file system cannot.
  virtual bool punch_hole(const File& file, uint64_t offset, uint64_t size_bytes);

  // As replace_file, but the content is read back first. For one writer at a time.
  void replace(const std::filesystem::path& path, std::string_view content);
};

// Where a file is written before it gets its name. The next attempt overwrites what a kill leaves there.
std::filesystem::path partial_path(const std::filesystem::path& path);

// The space that removing this name would free: none for a link, or for one of a file's several names.
uint64_t bytes_freed_by_removing(const std::filesystem::path& path);

}  // namespace millrace
