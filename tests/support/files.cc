#include "support/files.h"

#include <unistd.h>

#include <cstdlib>

#include "base/file.h"
#include "base/system.h"

namespace millrace {
namespace {

// Keeps what Millrace notes by itself from the user's state folder, and from other test programs.
const TemporaryFolder kStateFolder;
[[maybe_unused]] const int kStateFolderIsSet = ::setenv("XDG_STATE_HOME", kStateFolder.path().c_str(), 1);

}  // namespace

std::filesystem::path golden_path(std::string_view name) {
  return std::filesystem::path(MILLRACE_TEST_DATA) / "golden" / name;
}

std::filesystem::path demo_path() { return std::filesystem::path(MILLRACE_TEST_DATA) / "../../demo"; }

std::optional<std::filesystem::path> released_files() { return environment_variable("MILLRACE_K3_FILES"); }

size_t fault_seeds(size_t usual) {
  const std::optional<std::string> given = environment_variable("MILLRACE_FAULT_SEEDS");
  return given ? std::stoul(*given) : usual;
}

std::string read_bytes(const std::filesystem::path& path) {
  const File file = File::open(path);
  std::string bytes(file.size_bytes(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void write_bytes(const std::filesystem::path& path, std::string_view bytes) {
  File::create(path).append(bytes_of(bytes));
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "millrace-test-XXXXXX";
  require(::mkdtemp(pattern.data()) != nullptr, "a temporary folder can be made");
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace millrace
