// The doctor's findings, and its checks of the machine.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "base/progress.h"
#include "install/placement/place.h"

namespace millrace {

struct Finding {
  enum class Status : uint8_t {
    kOk,
    kRepaired,
    kWarning,  // The model runs, but slower or with less protection.
    kProblem,
  };

  Status status = Status::kOk;
  std::string subject;
  std::string detail;
  std::string remedy;  // For a warning or a problem.
};

class Findings {
 public:
  // `on_finding` hears of each as it is made.
  explicit Findings(std::function<void(const Finding&)> on_finding = {}) : on_finding_(std::move(on_finding)) {}

  const std::vector<Finding>& all() const { return all_; }
  bool has_problem() const;

  // A warning's or a problem's line is as an Error's: the cause, then the remedy after a semicolon.
  void add(Finding::Status status, std::string subject, const std::string& line);
  void ok(std::string subject, const std::string& line) { add(Finding::Status::kOk, std::move(subject), line); }
  void repaired(std::string subject, const std::string& line) {
    add(Finding::Status::kRepaired, std::move(subject), line);
  }
  void warn(std::string subject, const std::string& line) { add(Finding::Status::kWarning, std::move(subject), line); }
  void problem(std::string subject, const std::string& line) {
    add(Finding::Status::kProblem, std::move(subject), line);
  }
  // An Error from the check becomes a problem. Returns whether there was none.
  bool attempt(const std::string& subject, const std::function<void()>& check);

 private:
  std::function<void(const Finding&)> on_finding_;
  std::vector<Finding> all_;
};

// The CPU, the GPU, their kernels, memory, and how drives can be read. It opens no model.
void check_runtime(const Notice& notice, const Cancellation& cancellation, Findings& findings);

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
