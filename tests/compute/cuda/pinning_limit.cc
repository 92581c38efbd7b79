// Linked into a program with --wrap, this makes a real driver refuse to pin more than MILLRACE_TEST_PINNABLE_BYTES, as
// WSL2's does.
#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"

namespace {

std::mutex mutex;
std::map<void*, size_t> sizes_bytes;
uint64_t pinned_bytes = 0;

}  // namespace

extern "C" {

cudaError_t __real_cudaHostRegister(void* address, size_t size_bytes, unsigned flags);
cudaError_t __real_cudaHostUnregister(void* address);

cudaError_t __wrap_cudaHostRegister(void* address, size_t size_bytes, unsigned flags) {
  using namespace millrace;
  static const uint64_t most_bytes = parse_bytes(environment_variable("MILLRACE_TEST_PINNABLE_BYTES").value_or("1G"));
  const std::lock_guard lock(mutex);
  if (pinned_bytes + size_bytes > most_bytes) {
    fmt::print(stderr, "refused to pin more than {}\n", format_bytes(pinned_bytes));
    // A failure of the driver's own, which it remembers as it would that refusal.
    return __real_cudaHostRegister(nullptr, size_bytes, flags);
  }
  pinned_bytes += sizes_bytes[address] = size_bytes;
  return __real_cudaHostRegister(address, size_bytes, flags);
}

cudaError_t __wrap_cudaHostUnregister(void* address) {
  const std::lock_guard lock(mutex);
  pinned_bytes -= sizes_bytes.extract(address).mapped();
  return __real_cudaHostUnregister(address);
}

}  // extern "C"
