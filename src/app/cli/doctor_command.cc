#include <array>
#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "app/cli/stats_report.h"
#include "install/doctor/doctor.h"

namespace millrace {
namespace {

std::string_view name_of(Finding::Status status) {
  constexpr std::array<std::string_view, 4> kNames = {"ok", "repaired", "warning", "problem"};
  return kNames.at(static_cast<size_t>(status));
}

void print_finding(const Finding& finding) {
  console().print(fmt::format("{:<9} {}: {}\n", name_of(finding.status), finding.subject, finding.detail));
  if (!finding.remedy.empty()) console().print(fmt::format("{:<9} to mend it, {}\n", "", finding.remedy));
}

class DoctorCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, request_.model_root);
    declare_mirrors(options, request_.mirrors);
    options.flag("--runtime-only", runtime_only_, "Check the machine, and no model");
    options.flag("--deep", request_.is_deep, "Read every copy of every weight against its checksums");
    options.flag("--repair", request_.repairs, "As --deep, and refill what is damaged from another home or the Hub");
    options.flag("--json", json_, "Print the findings as one JSON object");
  }

  void check() const override {
    if (runtime_only_ && (request_.is_deep || request_.repairs))
      fail("--runtime-only goes with neither --deep nor --repair");
  }

  int run() override {
    const InterruptScope interrupts;
    request_.is_deep |= request_.repairs;
    request_.progress = byte_progress;
    request_.notice = note_on_console;
    Findings findings(json_ ? nullptr : print_finding);
    check_runtime(findings);
    if (!runtime_only_) check_installation(request_, findings, system_disk(), interruption());
    console().clear_status();
    if (json_) {
      nlohmann::ordered_json result = {{"ok", !findings.has_problem()}};
      for (const Finding& finding : findings.all()) {
        result["findings"].push_back({{"status", name_of(finding.status)},
                                      {"subject", finding.subject},
                                      {"detail", finding.detail},
                                      {"remedy", finding.remedy}});
      }
      console().print(json_line(result));
    }
    return findings.has_problem() ? kExitFailure : 0;
  }

 private:
  DoctorRequest request_;
  bool runtime_only_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_doctor_command() { return std::make_unique<DoctorCommand>(); }

}  // namespace millrace
