// A server notes itself in the state folder, so that its user's other commands can find it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace millrace {

struct RunningServer {
  std::string url;
  std::filesystem::path model_root;
  bool is_exact = true;
};

// It counts for as long as the result lives, or until a kill. A failure is only a notice.
std::shared_ptr<void> note_running_server(const RunningServer& server);

std::optional<RunningServer> find_running_server(const std::filesystem::path& model_root);

}  // namespace millrace
