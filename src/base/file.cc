#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utf8proc.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"
#include "base/host_memory.h"
#include "base/platform.h"
#include "base/stopwatch.h"
#include "base/units.h"

namespace millrace {
namespace {

// macOS refuses a read or a write of 2 GiB, where Linux does a part of it.
constexpr size_t kMaxTransferBytes = kGiB;

[[noreturn]] void fail_with_errno(std::string_view action, const std::filesystem::path& path, int code = errno) {
  const char* remedy = "check the drive and try again";
  if (code == ENOSPC || code == EDQUOT) remedy = "free some space or choose another drive";
  if (code == ENOENT || code == ENOTDIR || code == EISDIR || code == EEXIST) remedy = "check the path";
  if (code == EACCES || code == EPERM || code == EROFS) remedy = "check its permissions";
  if (code == EMFILE) remedy = "raise the limit with ulimit -n";
  fail("cannot {} {}: {}; {}", action, quote_path(path), describe_errno(code), remedy);
}

int open_descriptor(const std::filesystem::path& path, int flags) {
  const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_with_errno((flags & O_CREAT) != 0 ? "create" : "open", path);
  return descriptor;
}

struct stat status_of(const File& file) {
  struct stat status {};
  if (::fstat(file.descriptor(), &status) != 0) fail_with_errno("inspect", file.path());
  return status;
}

bool try_to_bypass_cache(int descriptor) {
  if (!platform::bypass_cache(descriptor)) return false;
  // Some file systems accept the flag and refuse the reads.
  const HostMemory probe(kPageBytes);
  if (::pread(descriptor, probe.data(), kPageBytes, 0) >= 0 || errno != EINVAL) return true;
  ::fcntl(descriptor, F_SETFL, 0);
  return false;
}

template <typename WriteSome>
void write_all(const File& file, std::span<const std::byte> bytes, WriteSome write_some) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = write_some(bytes.subspan(done, std::min(bytes.size() - done, kMaxTransferBytes)), done);
    if (count < 0 && errno != EINTR) fail_with_errno("write", file.path());
    if (count > 0) done += static_cast<size_t>(count);
  }
}

std::string utf16_to_utf8(std::string_view bytes, const std::filesystem::path& name) {
  const size_t high = bytes[0] == '\xff' ? 1 : 0;
  const auto unit_at = [&](size_t at) -> char32_t {
    if (at + 2 > bytes.size()) fail("{} ends inside a UTF-16 character; save it as UTF-8", quote_path(name));
    return static_cast<uint8_t>(bytes[at + high]) << 8 | static_cast<uint8_t>(bytes[at + 1 - high]);
  };
  std::string text;
  for (size_t at = 2; at < bytes.size(); at += 2) {
    char32_t code = unit_at(at);
    if (code >> 10 == 0xd800 >> 10 && unit_at(at + 2) >> 10 == 0xdc00 >> 10) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit_at(at) & 0x3ff));
    } else if (code == 0 || code >> 11 == 0xd800 >> 11) {
      fail("{} is not valid UTF-16 text at byte {}; save it as UTF-8", quote_path(name), at);
    }
    append_character(code, text);
  }
  return text;
}

std::string read_all(int descriptor, const std::filesystem::path& name, uint64_t limit_bytes) {
  std::string text;
  std::string chunk(64 * kKiB, '\0');
  while (const ssize_t count = ::read(descriptor, chunk.data(), chunk.size())) {
    if (count < 0 && errno != EINTR) fail_with_errno("read", name);
    if (count > 0) text.append(chunk, 0, static_cast<size_t>(count));
    if (text.size() > limit_bytes) {
      fail("{} is larger than the limit of {}; check that it is the right file", quote_path(name),
           format_bytes(limit_bytes));
    }
  }
  return text;
}

std::string read_text(int descriptor, const std::filesystem::path& name, uint64_t limit_bytes) {
  return decode_text(read_all(descriptor, name, limit_bytes), name);
}

struct Closer {
  int descriptor;
  ~Closer() { ::close(descriptor); }
};

}  // namespace

void append_character(char32_t code, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data()));
}

std::filesystem::path nearest_existing(const std::filesystem::path& path) {
  std::filesystem::path folder = std::filesystem::absolute(path);
  while (is_absent(folder)) folder = folder.parent_path();
  return folder;
}

File File::open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  File file(path, open_descriptor(path, O_RDONLY | O_NONBLOCK));
  if (!S_ISREG(status_of(file).st_mode)) fail("{} is not a regular file; check the path", quote_path(path));
  ::fcntl(file.descriptor_, F_SETFL, 0);
  return file;
}

File File::open_uncached(const std::filesystem::path& path) {
  File file = open(path);
  file.bypasses_cache_ = try_to_bypass_cache(file.descriptor_);
  return file;
}

File File::create(const std::filesystem::path& path) {
  File file(path, open_descriptor(path, O_WRONLY | O_CREAT | O_TRUNC));
  platform::write_past_cache(file.descriptor_);
  return file;
}

File File::open_for_writing(const std::filesystem::path& path) {
  File file(path, open_descriptor(path, O_WRONLY));
  platform::write_past_cache(file.descriptor_);
  return file;
}

File File::open_for_update(const std::filesystem::path& path) {
  File file(path, open_descriptor(path, O_RDWR | O_CREAT));
  file.bypasses_cache_ = try_to_bypass_cache(file.descriptor_);
  return file;
}

File File::over(std::filesystem::path name, std::shared_ptr<const ByteSource> source) {
  File file(std::move(name), -1);
  file.source_ = std::move(source);
  file.bypasses_cache_ = true;
  return file;
}

File::File(File&& other) noexcept : descriptor_(-1) { *this = std::move(other); }

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(bypasses_cache_, other.bypasses_cache_);
  std::swap(source_, other.source_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

uint64_t File::size_bytes() const {
  return source_ ? source_->size_bytes() : static_cast<uint64_t>(status_of(*this).st_size);
}

void File::read_at(uint64_t offset, std::span<std::byte> destination) const {
  read_at_least(offset, destination, destination.size());
}

void File::read_at_least(uint64_t offset, std::span<std::byte> destination, size_t least_bytes) const {
  if (source_) return source_->read(offset, destination.first(least_bytes));
  for (size_t done = 0; done < least_bytes;) {
    const size_t wanted_bytes = std::min(destination.size() - done, kMaxTransferBytes);
    const ssize_t count =
        ::pread(descriptor_, destination.data() + done, wanted_bytes, static_cast<off_t>(offset + done));
    if (count == 0) fail("{} ends early, at byte {}; download or copy it again", quote_path(path_), offset + done);
    if (count < 0 && errno != EINTR) fail_with_errno("read", path_);
    if (count > 0) done += static_cast<size_t>(count);
  }
}

void File::read_unaligned(uint64_t offset, std::span<std::byte> destination) const {
  if (source_ || !bypasses_cache_) return read_at(offset, destination);
  // Holds an extent's pages, and stays in a core's cache.
  thread_local const HostMemory pages(512 * kKiB + kPageBytes);
  while (!destination.empty()) {
    const uint64_t lead_bytes = offset % kPageBytes;
    const size_t count = std::min<uint64_t>(destination.size(), pages.size_bytes() - lead_bytes);
    read_at_least(offset - lead_bytes, pages.bytes().first(round_up(lead_bytes + count, kPageBytes)),
                  lead_bytes + count);
    std::copy_n(pages.data() + lead_bytes, count, destination.data());
    destination = destination.subspan(count);
    offset += count;
  }
}

void File::write_at(uint64_t offset, std::span<const std::byte> bytes) const {
  write_all(*this, bytes, [&](std::span<const std::byte> rest, size_t done) {
    return ::pwrite(descriptor_, rest.data(), rest.size(), static_cast<off_t>(offset + done));
  });
}

void File::append(std::span<const std::byte> bytes) const {
  write_all(*this, bytes,
            [&](std::span<const std::byte> rest, size_t) { return ::write(descriptor_, rest.data(), rest.size()); });
}

void File::resize(uint64_t size_bytes) const {
  if (::ftruncate(descriptor_, static_cast<off_t>(size_bytes)) != 0) fail_with_errno("resize", path_);
}

void File::sync() const {
  if (!platform::flush_to_drive(descriptor_)) fail_with_errno("write", path_);
}

void File::drop_cached(uint64_t offset, uint64_t size_bytes) const {
  platform::drop_cached(descriptor_, offset, size_bytes);
}

std::string decode_text(std::string bytes, const std::filesystem::path& name) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return utf16_to_utf8(bytes, name);
  bytes.erase(0, byte_order_mark_bytes(bytes));
  return bytes;
}

std::string read_text_file(const std::filesystem::path& path, uint64_t limit_bytes) {
  const Closer file{open_descriptor(path, O_RDONLY)};
  return read_text(file.descriptor, path, limit_bytes);
}

std::string read_standard_input(uint64_t limit_bytes) { return read_text(STDIN_FILENO, "standard input", limit_bytes); }

std::string read_raw_file(const std::filesystem::path& path, uint64_t limit_bytes) {
  const Closer file{open_descriptor(path, O_RDONLY)};
  return read_all(file.descriptor, path, limit_bytes);
}

std::string read_raw_standard_input(uint64_t limit_bytes) {
  return read_all(STDIN_FILENO, "standard input", limit_bytes);
}

bool is_absent(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() == std::filesystem::file_type::not_found;
}

std::vector<std::string> list_folder(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) fail("cannot list {}: {}; check the path and its permissions", quote_path(folder), error.message());
  std::sort(names.begin(), names.end());
  return names;
}

void create_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail_with_errno("create the folder", path, error.value());
}

LockResult try_lock(int descriptor, LockKind kind, double patience_seconds) {
  const Stopwatch waited;
  while (::flock(descriptor, (kind == LockKind::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB) != 0) {
    if (errno == EINTR) continue;
    if (errno != EWOULDBLOCK) return {.error_code = errno};
    if (waited.seconds() >= patience_seconds) return {.is_refused = true};
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return {};
}

namespace {

uint64_t nanoseconds_of(timespec time) { return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec; }

}  // namespace

uint64_t file_stamp(const std::filesystem::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return 0;
  // Not the inode, which some file systems number anew at each mount.
  const std::array facts = {static_cast<uint64_t>(status.st_size), nanoseconds_of(platform::modified_time(status)),
                            nanoseconds_of(platform::changed_time(status))};
  return checksum_of(std::as_bytes(std::span(facts)));
}

uint64_t writing_stamp(const std::filesystem::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return 0;
  return nanoseconds_of(platform::modified_time(status)) + static_cast<uint64_t>(status.st_size);
}

uint64_t changed_nanoseconds(const std::filesystem::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? nanoseconds_of(platform::changed_time(status)) : 0;
}

uint64_t written_nanoseconds(const std::filesystem::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? nanoseconds_of(platform::modified_time(status)) : 0;
}

uint64_t inode_of(const std::filesystem::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

std::filesystem::path real_path(const std::filesystem::path& path) {
  const std::filesystem::path absolute = std::filesystem::absolute(path);
  std::error_code error;
  std::filesystem::path real = std::filesystem::weakly_canonical(absolute, error);
  if (error) real = absolute.lexically_normal();
  return real.has_filename() ? real : real.parent_path();
}

}  // namespace millrace
