#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/progress.h"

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

}  // namespace millrace
