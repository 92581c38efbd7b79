#pragma once

#include <sys/types.h>

#include <filesystem>

namespace millrace {

// The command-line tests' loopback Hub, serving one folder as the release. This process uses it from then on.
class HubProcess {
 public:
  explicit HubProcess(const std::filesystem::path& model);
  HubProcess(const HubProcess&) = delete;
  HubProcess& operator=(const HubProcess&) = delete;
  ~HubProcess();

 private:
  pid_t process_ = 0;
};

}  // namespace millrace
