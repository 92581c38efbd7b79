// With MILLRACE_FUZZ_TARGET, libFuzzer's entry. With MILLRACE_FUZZ_SAMPLES, it only writes a folder for each target
// there.
#include <cstdlib>

#include "base/file.h"
#include "base/system.h"
#include "support/files.h"
#include "targets.h"

namespace {

millrace::FuzzTarget chosen;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  using namespace millrace;
  const std::optional<std::string> samples = environment_variable("MILLRACE_FUZZ_SAMPLES");
  for (const FuzzTarget& target : fuzz_targets()) {
    if (target.name == environment_variable("MILLRACE_FUZZ_TARGET")) chosen = target;
    for (size_t index = 0; samples && index < target.samples.size(); ++index) {
      create_folder(std::filesystem::path(*samples) / target.name);
      write_bytes(fmt::format("{}/{}/sample-{}", *samples, target.name, index), target.samples[index]);
    }
  }
  if (!chosen.parse) std::exit(samples ? 0 : 2);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    chosen.parse({reinterpret_cast<const char*>(data), size});
  } catch (const millrace::Error&) {
    // A refusal is a right answer.
  }
  return 0;
}
