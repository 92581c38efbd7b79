#pragma once

#include <filesystem>

#include "base/file.h"

namespace millrace {

// Every change that Millrace makes to the files that it keeps, and what it asks about their space, so that tests can
// make any of it fail. Failures are Errors. A change of a name is durable when it returns.
class DiskAccess {
 public:
  virtual ~DiskAccess() = default;

  virtual uint64_t device(const std::filesystem::path& path);
  virtual uint64_t free_bytes(const std::filesystem::path& folder);

  virtual void create_folder(const std::filesystem::path& path);
  // A new, empty file. It takes the name, and never writes through a link that had it.
  virtual File create(const std::filesystem::path& path);
  // The same, but only its owner can read it.
  File create_private(const std::filesystem::path& path);
  // These do what File's functions of the same names do.
  virtual File open_for_update(const std::filesystem::path& path);
  virtual File open_for_writing(const std::filesystem::path& path);
  void rename(const std::filesystem::path& from, const std::filesystem::path& to);
  // Not durable, so it is for what a checksum guards and can be made again.
  virtual void rename_unsynced(const std::filesystem::path& from, const std::filesystem::path& to);
  // A file, a link or an empty folder. One that is absent is fine.
  virtual void remove(const std::filesystem::path& path);

  // Thread-safe.
  virtual void write(const File& file, uint64_t offset, std::span<const std::byte> bytes);
  virtual void sync(const File& file);
  // Growing takes the space at once, where the file system can.
  virtual void resize(const File& file, uint64_t size_bytes);
  // Gives a part of a file back. False if the file system cannot.
  virtual bool punch_hole(const File& file, uint64_t offset, uint64_t size_bytes);

  // Whether its file system has them. One that has none, such as exFAT, zeroes the gap before a write past the last.
  bool can_have_holes(const File& file);

  // Renames a file to its replaced_path(), and returns that.
  std::filesystem::path set_aside(const std::filesystem::path& path);

  // Durably gives `path` this content, which is read back first. After a kill or a full disk it holds the old content
  // or the new, whole. For one writer at a time.
  void replace(const std::filesystem::path& path, std::string_view content);
};

// Where a file is written before it gets its name. The next attempt overwrites what a kill leaves there.
std::filesystem::path partial_path(const std::filesystem::path& path);

// The same where several processes and threads may write one name at once.
std::filesystem::path unique_partial_path(const std::filesystem::path& path);

// An unused name under which to keep a file that may hold the user's changes.
std::filesystem::path replaced_path(const std::filesystem::path& path);

// The disk itself, for writers that are given no other.
DiskAccess& system_disk();

// Every kept file is written this way: under a temporary name, which becomes the real one once the file is whole.
class PendingFile {
 public:
  enum class Readers : uint8_t { kAnyone, kOwner };

  PendingFile(DiskAccess& disk, std::filesystem::path path, std::filesystem::path partial,
              Readers readers = Readers::kAnyone);
  PendingFile(DiskAccess& disk, const std::filesystem::path& path) : PendingFile(disk, path, partial_path(path)) {}
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  // Deletes a file that never got its name.
  ~PendingFile();

  const File& file() const { return file_; }
  // Thread-safe.
  void write(uint64_t offset, std::span<const std::byte> bytes) const { disk_.write(file_, offset, bytes); }
  void sync() const { disk_.sync(file_); }
  // After sync().
  void publish();
  // For a cache: what a power cut leaves of it must fail its checksum.
  void publish_unsynced();

 private:
  DiskAccess& disk_;
  std::filesystem::path path_;
  std::filesystem::path partial_;  // Empty once it has its name.
  File file_;
};

// Writes a file that a checksum guards and that can be made again, and its folder. Several may write it at once.
void write_cache_file(const std::filesystem::path& path, std::string_view content, DiskAccess& disk = system_disk());

// Tells file systems apart. It follows links.
uint64_t device_of(const std::filesystem::path& path);

// The space that removing this name would free: none for a link, or for one of a file's several names.
uint64_t bytes_freed_by_removing(const std::filesystem::path& path);

}  // namespace millrace
