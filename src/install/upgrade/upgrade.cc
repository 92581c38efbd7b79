#include "install/upgrade/upgrade.h"

#include <algorithm>
#include <fstream>
#include <iterator>

#include "base/disk_access.h"
#include "base/error.h"
#include "base/file.h"
#include "base/file_lock.h"
#include "install/upgrade/checkout.h"
#include "install/upgrade/process.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Released programs ask newer sources for these, so cmake/program.cmake must keep them.
constexpr const char* kNextTarget = "millrace-next";
constexpr const char* kNextProgram = "next/millrace";

// Empty if there is no such cache or entry.
std::string cache_entry(const fs::path& build, std::string_view name_and_type) {
  std::ifstream cache(build / "CMakeCache.txt");
  const std::string start = fmt::format("{}=", name_and_type);
  for (std::string line; std::getline(cache, line);) {
    if (line.starts_with(start)) return line.substr(start.size());
  }
  return "";
}

bool is_from_debian_package(const fs::path& program) try {
  return first_line_of({"dpkg-query", "--search", program.native()}).value_or("").starts_with("millrace:");
} catch (const Error&) {
  return false;
}

[[noreturn]] void explain_installed(const fs::path& program) {
  if (is_from_debian_package(program)) {
    fail("{} came from a package; install a newer one with: sudo apt install ./millrace_VERSION_ARCH.deb",
         quote_path(program));
  }
  fail(
      "{} is an installed copy; install a newer package or tarball over it, or in its checkout run build/millrace "
      "upgrade and then cmake --install build",
      quote_path(program));
}

bool have_same_bytes(const fs::path& one, const fs::path& other) {
  std::ifstream first(one, std::ios::binary);
  std::ifstream second(other, std::ios::binary);
  using Bytes = std::istreambuf_iterator<char>;
  return std::equal(Bytes(first), Bytes(), Bytes(second), Bytes());
}

std::optional<std::string> version_of(const fs::path& program) try {
  return first_line_of({program.native(), "--version"});
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

void upgrade(const fs::path& program, size_t jobs, const Cancellation& cancellation,
             const std::function<void(const std::string& line)>& note) {
  const fs::path build = program.parent_path();
  if (cache_entry(build, "CMAKE_PROJECT_NAME:STATIC") != "millrace") explain_installed(program);
  const fs::path checkout = cache_entry(build, "CMAKE_HOME_DIRECTORY:INTERNAL");
  std::error_code ignored;
  if (!fs::equivalent(build, cache_entry(build, "CMAKE_CACHEFILE_DIR:INTERNAL"), ignored) ||
      !fs::exists(checkout, ignored)) {
    fail("{} or its sources have moved since the build; run git pull in the checkout and build in a new folder",
         quote_path(build));
  }
  const File lock = File::create(build / "upgrade.lock");
  if (try_lock(lock.descriptor(), LockKind::kExclusive).is_refused) {
    fail("another upgrade of {} is running; wait for it to end", quote_path(build));
  }

  note(fmt::format("fetching into {}", quote_path(checkout)));
  const CheckoutMove move = fast_forward(checkout, cancellation);
  if (move.from != move.to) note(fmt::format("moved from {} to {}", move.from, move.to));

  // This runs with no new commit too: an earlier upgrade may have got no further than the sources. The build folder
  // remembers the options. A killed linker leaves a file that make would take for finished.
  note(fmt::format("building in {}", quote_path(build)));
  fs::remove(build / kNextProgram, ignored);
  const bool built =
      run_program({"cmake", "-S", checkout.native(), "-B", build.native(), "--log-level=WARNING"}) &&
      !cancellation.requested() &&
      run_program({"cmake", "--build", build.native(), "--target", kNextTarget, "--parallel", std::to_string(jobs)});
  cancellation.throw_if_requested();
  if (!built) {
    fail(
        "the build of {} failed, and the old program is kept; mend what it reports above (scripts/build installs "
        "missing packages), then upgrade again",
        move.to);
  }

  // Under this name, the build of a killed upgrade cannot write to it.
  const fs::path candidate = build / "next/candidate";
  system_disk().rename(build / kNextProgram, candidate);
  const std::optional<std::string> version = version_of(candidate);
  cancellation.throw_if_requested();
  if (!version) {
    fail("the build of {} does not start, and the old program is kept; run {} to see why", move.to,
         quote_path(candidate));
  }
  const fs::path current = build / "millrace";
  if (have_same_bytes(candidate, current)) {
    fs::remove(candidate, ignored);
    return note(fmt::format("{} at {} is up to date", *version, move.to));
  }
  File::open(candidate).sync();
  system_disk().rename(candidate, current);
  note(fmt::format("upgraded {} to {} at {}", quote_path(current), *version, move.to));
}

}  // namespace millrace
