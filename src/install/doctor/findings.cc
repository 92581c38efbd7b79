#include "install/doctor/findings.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {

bool Findings::has_problem() const {
  return std::any_of(all_.begin(), all_.end(),
                     [](const Finding& each) { return each.status == Finding::Status::kProblem; });
}

void Findings::add(Finding::Status status, std::string subject, const std::string& line) {
  const size_t cut = status >= Finding::Status::kWarning ? line.rfind("; ") : std::string::npos;
  all_.push_back(
      {status, std::move(subject), line.substr(0, cut), cut == std::string::npos ? "" : line.substr(cut + 2)});
  if (on_finding_) on_finding_(all_.back());
}

bool Findings::attempt(const std::string& subject, const std::function<void()>& check) {
  try {
    check();
    return true;
  } catch (const Error& error) {
    problem(subject, error.what());
    return false;
  }
}

}  // namespace millrace
