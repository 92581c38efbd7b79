#include "fake_macos.h"

#include <IOKit/pwr_mgt/IOPMLib.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <vector>

// The linker's --wrap sends the program's calls to __wrap_NAME, and these to the C library.
extern "C" {
int __real_fcntl(int descriptor, int command, ...);
ssize_t __real_pread(int descriptor, void* bytes, size_t size_bytes, off_t offset);
ssize_t __real_pwrite(int descriptor, const void* bytes, size_t size_bytes, off_t offset);
void* __real_mmap(void* address, size_t size_bytes, int protection, int flags, int descriptor, off_t offset);
int __real_munmap(void* address, size_t size_bytes);
long __real_sysconf(int name);
}

namespace millrace::fake_macos {
namespace {

struct Cached {
  uint64_t offset;
  std::string bytes;
};

struct Mapping {
  ino_t file;
  uint64_t offset;
};

struct Kernel {
  std::mutex mutex;
  std::map<ino_t, std::vector<Cached>> cache;  // Oldest first.
  std::map<void*, Mapping> mappings;
  size_t assertions = 0;
};

// Never destroyed, since threads' buffers are unmapped after that would be.
Kernel& kernel() {
  static Kernel& instance = *new Kernel;
  return instance;
}

ino_t file_of(int descriptor) {
  struct stat status {};
  ::fstat(descriptor, &status);
  return status.st_ino;
}

ino_t file_at(const std::filesystem::path& path) {
  struct stat status {};
  ::stat(path.c_str(), &status);
  return status.st_ino;
}

// F_NOCACHE is kept in a setting that Millrace leaves alone, and that ends with the descriptor.
int set_uncached(int descriptor) { return __real_fcntl(descriptor, F_SETSIG, SIGURG); }
bool is_uncached(int descriptor) { return __real_fcntl(descriptor, F_GETSIG) == SIGURG; }

bool is_garbled(int descriptor) {
  const char* part = std::getenv("FAKE_MACOS_GARBLED");
  if (part == nullptr) return false;
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor));
  return path.native().find(part) != std::string::npos;
}

void record(const char* line) {
  if (const char* path = std::getenv("FAKE_MACOS_ASSERTIONS")) std::ofstream(path, std::ios::app) << line << '\n';
}

}  // namespace

Machine& machine() {
  static Machine instance;
  return instance;
}

uint64_t cached_bytes(const std::filesystem::path& path) {
  const std::lock_guard lock(kernel().mutex);
  uint64_t total = 0;
  for (const Cached& cached : kernel().cache[file_at(path)]) total += cached.bytes.size();
  return total;
}

void plant_in_cache(const std::filesystem::path& path, uint64_t offset, const std::string& bytes) {
  const std::lock_guard lock(kernel().mutex);
  kernel().cache[file_at(path)].push_back({offset, bytes});
}

extern "C" {

int __wrap_fcntl(int descriptor, int command, ...) {
  va_list arguments;
  va_start(arguments, command);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (command == F_NOCACHE) return set_uncached(descriptor);
  if (command == F_FULLFSYNC) return ::fsync(descriptor);
  if (command != F_PUNCHHOLE) return __real_fcntl(descriptor, command, argument);
  const auto* hole = static_cast<const fpunchhole_t*>(argument);
  return ::fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, hole->fp_offset, hole->fp_length);
}

ssize_t __wrap_pwrite(int descriptor, const void* bytes, size_t size_bytes, off_t offset) {
  constexpr size_t kLargeWriteBytes = 4096;
  std::string written(static_cast<const char*>(bytes), size_bytes);
  if (!is_uncached(descriptor)) {
    const std::lock_guard lock(kernel().mutex);
    kernel().cache[file_of(descriptor)].push_back({static_cast<uint64_t>(offset), written});
  }
  if (size_bytes >= kLargeWriteBytes && is_garbled(descriptor)) written.front() ^= 1;
  return __real_pwrite(descriptor, written.data(), size_bytes, offset);
}

ssize_t __wrap_pread(int descriptor, void* bytes, size_t size_bytes, off_t offset) {
  const ssize_t count = __real_pread(descriptor, bytes, size_bytes, offset);
  if (count <= 0) return count;
  const std::lock_guard lock(kernel().mutex);
  for (const Cached& cached : kernel().cache[file_of(descriptor)]) {
    const uint64_t start = std::max<uint64_t>(cached.offset, offset);
    const uint64_t end = std::min<uint64_t>(cached.offset + cached.bytes.size(), offset + count);
    if (start < end)
      cached.bytes.copy(static_cast<char*>(bytes) + (start - offset), end - start, start - cached.offset);
  }
  return count;
}

void* __wrap_mmap(void* address, size_t size_bytes, int protection, int flags, int descriptor, off_t offset) {
  if (descriptor < 0) return __real_mmap(address, size_bytes, protection, flags, descriptor, offset);
  const bool is_write_only = (__real_fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY;
  if (offset % kPageBytes != 0 || (is_write_only && protection != PROT_NONE)) {
    errno = EINVAL;
    return MAP_FAILED;  // NOLINT(performance-no-int-to-ptr): the system's own cast.
  }
  // Linux maps no write-only descriptor at all.
  void* mapped = protection == PROT_NONE
                     ? __real_mmap(address, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : __real_mmap(address, size_bytes, protection, flags, descriptor, offset);
  const std::lock_guard lock(kernel().mutex);
  if ((flags & MAP_SHARED) != 0) kernel().mappings[mapped] = {file_of(descriptor), static_cast<uint64_t>(offset)};
  return mapped;
}

int __wrap_munmap(void* address, size_t size_bytes) {
  const std::lock_guard lock(kernel().mutex);
  kernel().mappings.erase(address);
  return __real_munmap(address, size_bytes);
}

int __wrap_msync(void* address, size_t size_bytes, int flags) {
  const std::lock_guard lock(kernel().mutex);
  const auto mapping = kernel().mappings.find(address);
  if (mapping == kernel().mappings.end() || (flags & MS_INVALIDATE) == 0) return 0;
  const uint64_t start = mapping->second.offset;
  std::erase_if(kernel().cache[mapping->second.file], [&](const Cached& cached) {
    return cached.offset >= start && cached.offset + cached.bytes.size() <= start + size_bytes;
  });
  return 0;
}

long __wrap_sysconf(int name) { return name == _SC_PAGESIZE ? kPageBytes : __real_sysconf(name); }

}  // extern "C"

}  // namespace millrace::fake_macos

namespace fake = millrace::fake_macos;

int _NSGetExecutablePath(char* path, uint32_t* size_bytes) {
  constexpr std::string_view kPath = "/proc/self/exe";
  if (*size_bytes > kPath.size()) {
    path[kPath.copy(path, kPath.size())] = '\0';
    return 0;
  }
  *size_bytes = kPath.size() + 1;
  return -1;
}

int sysctlbyname(const char* name, void* value, size_t* size_bytes, void* /*new_value*/, size_t /*new_bytes*/) {
  if (const auto text = fake::machine().texts.find(name); text != fake::machine().texts.end()) {
    std::memcpy(value, text->second.c_str(), std::min(*size_bytes, text->second.size() + 1));
    return 0;
  }
  const auto setting = fake::machine().settings.find(name);
  if (setting == fake::machine().settings.end()) return -1;
  std::memcpy(value, &setting->second, std::min(*size_bytes, sizeof setting->second));
  return 0;
}

int getmntinfo(darwin_statfs** mounts, int /*flags*/) {
  static darwin_statfs root = {MNT_LOCAL, "/"};
  *mounts = &root;
  return 1;
}

host_t mach_host_self() { return 1; }

int host_statistics64(host_t /*host*/, int /*flavor*/, host_info64_t statistics, mach_msg_type_number_t* /*count*/) {
  std::memcpy(statistics, &fake::machine().pages, sizeof(vm_statistics64_data_t));
  return KERN_SUCCESS;
}

IOReturn IOPMAssertionCreateWithName(CFStringRef type, IOPMAssertionLevel level, CFStringRef /*name*/,
                                     IOPMAssertionID* assertion) {
  const std::string_view kind = reinterpret_cast<const char*>(type);
  if (kind != "PreventUserIdleSystemSleep" || level != kIOPMAssertionLevelOn) return -1;
  const std::lock_guard lock(fake::kernel().mutex);
  if (fake::kernel().assertions++ == 0) fake::record("held");
  *assertion = 1;
  return kIOReturnSuccess;
}

IOReturn IOPMAssertionRelease(IOPMAssertionID assertion) {
  const std::lock_guard lock(fake::kernel().mutex);
  if (assertion == 1 && --fake::kernel().assertions == 0) fake::record("released");
  return kIOReturnSuccess;
}
