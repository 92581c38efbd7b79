#include "install/histories/hub_process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "storage/checkpoint/releases.h"
#include "support/files.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): macOS does not declare it.

namespace millrace {

HubProcess::HubProcess(const std::filesystem::path& model) {
  std::array<int, 2> ends{};
  require(::pipe(ends.data()) == 0, "a pipe can be made");
  std::vector<std::string> words = {"python3",
                                    (demo_path() / "../tests/app/loopback_hub.py").lexically_normal(),
                                    std::string(kReleases[0].weights.name),
                                    model,
                                    "--commit",
                                    std::string(kReleases[0].weights.commit)};
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  require(::posix_spawnp(&process_, "python3", &actions, nullptr, arguments.data(), environ) == 0, "python3 starts");
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);

  std::string line;
  for (char letter = 0; ::read(ends[0], &letter, 1) == 1 && letter != '\n';) line += letter;
  ::close(ends[0]);
  require(line.starts_with("HF_ENDPOINT=http://127.0.0.1"), "the loopback Hub says where it is");
  ::setenv("HF_ENDPOINT", line.substr(line.find('=') + 1).c_str(), 1);
  ::setenv("HF_TOKEN_PATH", "/dev/null", 1);
  ::setenv("no_proxy", "127.0.0.1", 1);
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"}) ::unsetenv(name);
}

HubProcess::~HubProcess() {
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
}

}  // namespace millrace
