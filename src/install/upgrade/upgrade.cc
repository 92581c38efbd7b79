#include "install/upgrade/upgrade.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "base/disk_access.h"
#include "base/error.h"
#include "base/file.h"
#include "install/upgrade/process.h"

namespace millrace {
namespace {

// Short names of commits. They are equal if there was nothing new.
struct CheckoutMove {
  std::string from;
  std::string to;
};

// Fetches the branch's upstream and moves to it. Whatever would need more than that is an Error, and changes no file.
// Files that Git does not track, such as a model's, are neither an obstacle nor ever overwritten.
CheckoutMove fast_forward(const std::filesystem::path& checkout, const Cancellation& cancellation) {
  // Set in a Git hook, for one, these would point every command at another repository.
  for (const char* name : {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}) ::unsetenv(name);
  const auto git = [&](ProgramCall call) {
    call.insert(call.begin(), {"git", "-C", checkout.native()});
    return call;
  };
  // A command that Ctrl-C ended has given no answer.
  const auto ask = [&](const ProgramCall& arguments) {
    std::optional<std::string> answer = first_line_of(git(arguments));
    cancellation.throw_if_requested();
    return answer;
  };
  const auto head = [&] { return ask({"rev-parse", "--short", "HEAD"}).value_or("no commit"); };
  const std::string where = quote_path(checkout);

  // Sources from an archive may lie inside some other repository.
  std::error_code ignored;
  if (!std::filesystem::exists(checkout / ".git", ignored)) {
    fail("{} is not a Git checkout; download newer sources and build them, or use git clone", where);
  }
  const std::optional<std::string> change = ask({"status", "--porcelain", "--untracked-files=no"});
  if (!change || ask({"rev-parse", "--show-prefix"}) != "") {
    fail("Git cannot read {}; run git status there to see why", where);
  }
  if (!change->empty()) fail("{} has uncommitted changes; commit them or git stash them, then upgrade again", where);
  const std::optional<std::string> branch = ask({"symbolic-ref", "--quiet", "--short", "HEAD"});
  if (!branch) fail("{} is on no branch; run git switch main there, then upgrade again", where);
  if (!ask({"config", fmt::format("branch.{}.merge", *branch)})) {
    fail("the branch {} of {} follows no other; run git switch main or git branch --set-upstream-to there",
         quote(*branch), where);
  }

  const bool fetched = run_program(git({"fetch"}));
  const std::optional<std::string> upstream = ask({"rev-parse", "--abbrev-ref", "@{upstream}"});
  if (!fetched || !upstream) fail("cannot fetch into {}; check the network, and git branch -vv there", where);
  const std::string from = head();
  if (ask({"merge-base", "--is-ancestor", "@{upstream}", "HEAD"})) return {from, from};
  if (!ask({"merge-base", "--is-ancestor", "HEAD", "@{upstream}"})) {
    fail("the branch {} of {} has diverged from {}; run git pull --rebase there, then upgrade again", quote(*branch),
         where, quote(*upstream));
  }
  // Stopped half way, this would leave changes that the next upgrade takes for the user's.
  if (!run_program(git({"merge", "--quiet", "--ff-only", "--no-overwrite-ignore", "@{upstream}"}), OnCtrlC::kFinish)) {
    fail("cannot fast-forward {}; mend what Git reports above, then upgrade again", where);
  }
  return {from, head()};
}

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
