#pragma once

#include <filesystem>

#include "base/cancellation.h"
#include "install/doctor/findings.h"
#include "install/placement/place.h"

namespace millrace {

// The CPU, the GPU, their kernels, memory, and how drives can be read. It opens no model.
void check_runtime(Findings& findings);

struct DoctorRequest {
  std::filesystem::path model_root;
  std::vector<std::filesystem::path> mirrors;
  bool is_deep = false;  // Reads every copy of every byte.
  bool repairs = false;  // Without it, nothing is written and the network is not used.
  StageProgress progress = no_progress;
  Notice notice = [](const std::string&) {};
};

// Every installed part.
void check_installation(const DoctorRequest& request, Findings& findings, DiskAccess& disk,
                        const Cancellation& cancellation);

}  // namespace millrace
