#include "install/upgrade/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <memory>

#include "base/error.h"
#include "base/units.h"

extern char** environ;

namespace millrace {
namespace {

constexpr size_t kMaxLineBytes = 64 * kKiB;

pid_t start(const ProgramCall& call, int output, bool shows_errors, OnCtrlC on_ctrl_c) {
  posix_spawn_file_actions_t streams;
  ::posix_spawn_file_actions_init(&streams);
  ::posix_spawn_file_actions_adddup2(&streams, output, STDOUT_FILENO);
  if (!shows_errors) ::posix_spawn_file_actions_addopen(&streams, STDERR_FILENO, "/dev/null", O_WRONLY, 0);

  // Millrace ignores these two, which a child would inherit.
  sigset_t restored;
  sigemptyset(&restored);
  sigaddset(&restored, SIGPIPE);
  sigaddset(&restored, SIGXFSZ);
  sigset_t blocked;
  sigemptyset(&blocked);
  if (on_ctrl_c == OnCtrlC::kFinish) sigaddset(&blocked, SIGINT);
  posix_spawnattr_t signals;
  ::posix_spawnattr_init(&signals);
  ::posix_spawnattr_setsigdefault(&signals, &restored);
  ::posix_spawnattr_setsigmask(&signals, &blocked);
  ::posix_spawnattr_setflags(&signals, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);

  std::vector<char*> words;
  for (const std::string& word : call) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  pid_t child = 0;
  const int code = ::posix_spawnp(&child, words[0], &streams, &signals, words.data(), environ);
  ::posix_spawnattr_destroy(&signals);
  ::posix_spawn_file_actions_destroy(&streams);
  if (code != 0) fail("cannot start {}: {}; check that it is installed", quote(call[0]), describe_errno(code));
  return child;
}

bool succeeds(pid_t child) {
  int status = 0;
  while (::waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return false;
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace

bool run_program(const ProgramCall& call, OnCtrlC on_ctrl_c) {
  return succeeds(start(call, STDERR_FILENO, true, on_ctrl_c));
}

std::optional<std::string> first_line_of(const ProgramCall& call) {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) fail("cannot make a pipe: {}; raise the limit with ulimit -n", describe_errno(errno));
  for (const int end : ends) ::fcntl(end, F_SETFD, FD_CLOEXEC);
  const auto close_stream = [](FILE* stream) { std::fclose(stream); };
  using Stream = std::unique_ptr<FILE, decltype(close_stream)>;
  const Stream reader(::fdopen(ends[0], "r"));
  Stream writer(::fdopen(ends[1], "w"));
  const pid_t child = start(call, ends[1], false, OnCtrlC::kStop);
  writer.reset();

  std::string text;
  for (int byte = 0; (byte = std::fgetc(reader.get())) != EOF;) {
    if (text.size() < kMaxLineBytes) text += static_cast<char>(byte);
  }
  if (!succeeds(child)) return std::nullopt;
  return text.substr(0, text.find('\n'));
}

}  // namespace millrace
