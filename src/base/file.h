// Files, folders and what the system knows about them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

struct FilePlace {
  std::filesystem::path path;
  uint64_t offset = 0;
};

// The content of a file that is not on disk in one piece, and may have gaps. Thread-safe.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  virtual uint64_t size_bytes() const = 0;
  virtual bool holds(uint64_t offset, uint64_t size_bytes) const = 0;
  // Any offset and size will do. A gap or a failure is an Error.
  virtual void read(uint64_t offset, std::span<std::byte> destination) const = 0;
  // The file on disk in which this byte lies, if there is one.
  virtual std::optional<FilePlace> place_of(uint64_t /*offset*/) const { return std::nullopt; }
};

// An open file. Every failure throws an Error that names the path. Positioned reads and writes are thread-safe.
class File {
 public:
  // A regular file, or a link to one.
  static File open(const std::filesystem::path& path);
  // As open(), but reads bypass the page cache where the file system allows it. Their offsets, sizes and buffers must
  // then be multiples of kPageBytes.
  static File open_uncached(const std::filesystem::path& path);
  // For writing: creates the file or empties it.
  static File create(const std::filesystem::path& path);
  // For writing into a file that exists, through the page cache.
  static File open_for_writing(const std::filesystem::path& path);
  // For reading and writing, both as in open_uncached(). Creates the file if it is missing.
  static File open_for_update(const std::filesystem::path& path);
  // For reading only. It has no descriptor, and `name` is for messages.
  static File over(std::filesystem::path name, std::shared_ptr<const ByteSource> source);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  bool bypasses_cache() const { return bypasses_cache_; }
  uint64_t size_bytes() const;
  // Null for a plain file. Where there is one, ask for no more than is wanted: a gap may follow in the same page.
  const ByteSource* source() const { return source_.get(); }
  bool holds(uint64_t offset, uint64_t size_bytes) const { return !source_ || source_->holds(offset, size_bytes); }

  // Fills all of `destination`; a file that ends first is an error.
  void read_at(uint64_t offset, std::span<std::byte> destination) const;
  // As read_at(), but only the first `least_bytes` must exist, since whole pages can reach past a file's end.
  void read_at_least(uint64_t offset, std::span<std::byte> destination, size_t least_bytes) const;
  // As read_at(), at any offset and of any size even if the file bypasses the cache, at the price of a copy.
  void read_unaligned(uint64_t offset, std::span<std::byte> destination) const;
  void write_at(uint64_t offset, std::span<const std::byte> bytes) const;
  // Writes at the file's own position, so it also serves pipes.
  void append(std::span<const std::byte> bytes) const;
  // Growing leaves a hole.
  void resize(uint64_t size_bytes) const;
  void sync() const;
  // Advises the system to forget these bytes; a size of 0 means to the end.
  void drop_cached(uint64_t offset, uint64_t size_bytes) const;

 private:
  File(std::filesystem::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
  bool bypasses_cache_ = false;
  std::shared_ptr<const ByteSource> source_;
};

inline std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

// A file's content as UTF-8: a byte-order mark is dropped, and UTF-16 that has one is converted.
std::string decode_text(std::string bytes, const std::filesystem::path& name);
// All of a file or pipe, decoded so. More than `limit_bytes` is an error.
std::string read_text_file(const std::filesystem::path& path, uint64_t limit_bytes);
std::string read_standard_input(uint64_t limit_bytes);
// Byte for byte.
std::string read_raw_file(const std::filesystem::path& path, uint64_t limit_bytes);
std::string read_raw_standard_input(uint64_t limit_bytes);

// A link to nowhere is not absent: it is a broken file.
bool is_absent(const std::filesystem::path& path);

// The names in a folder, sorted.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

// Creates a folder and its parents, if they are missing.
void create_folder(const std::filesystem::path& path);

enum class LockKind : uint8_t { kShared, kExclusive };

struct LockResult {
  bool is_refused = false;  // Another holder kept it.
  int error_code = 0;       // The errno of a file system that has no locks.
};

// Locks an open file or folder until the descriptor closes, waiting this long for other holders.
[[nodiscard]] LockResult try_lock(int descriptor, LockKind kind, double patience_seconds = 0);

// What a file system says of a file without reading it. Each follows links, and gives 0 for a file that is not there.

// Changes whenever the file is written or replaced, even by a program that puts its time back.
uint64_t file_stamp(const std::filesystem::path& path);

// A stamp of the file's size and time of writing alone, so it survives a rename or a copy that keeps times.
uint64_t writing_stamp(const std::filesystem::path& path);

// When it was last written, renamed or copied here, and when it was last written.
uint64_t changed_nanoseconds(const std::filesystem::path& path);
uint64_t written_nanoseconds(const std::filesystem::path& path);

// A folder's inode stays the same when it is renamed, and differs in a copy.
uint64_t inode_of(const std::filesystem::path& path);

// Absolute and without links, as far as it exists.
std::filesystem::path real_path(const std::filesystem::path& path);

// The path itself, made absolute, or else the nearest folder above it that exists.
std::filesystem::path nearest_existing(const std::filesystem::path& path);

// Appends the UTF-8 of a Unicode scalar value.
void append_character(char32_t code, std::string& text);

}  // namespace millrace
