// The commands that check or update this machine's installation.

#include <array>
#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/group_session.h"
#include "app/cli/stats_report.h"
#include "app/terminal/console.h"
#include "base/platform.h"
#include "base/system.h"
#include "install/doctor/doctor.h"
#include "install/doctor/group_checks.h"
#include "install/upgrade/upgrade.h"
#include "measure/drive_survey.h"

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

class DoctorCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    declare_model_root(options, engine_.model_root);
    declare_mirrors(options, engine_.mirrors);
    declare_host_seconds(options);
    options.flag("--runtime-only", runtime_only_, "Check the machine, and no model");
    options.flag("--deep", request_.is_deep, "Read every copy of every weight against its checksums");
    options.flag("--repair", request_.repairs, "As --deep, and refill what is damaged from another home or the Hub");
    options.flag("--json", json_, "Print the findings as one JSON object");
  }

  void check() const override {
    if (runtime_only_ && (request_.is_deep || request_.repairs))
      fail("--runtime-only goes with neither --deep nor --repair");
  }

  EngineOptions& engine_options() override { return engine_; }

  int lead() override {
    const InterruptScope interrupts;
    request_.model_root = engine_.model_root;
    request_.mirrors = engine_.mirrors;
    request_.is_deep |= request_.repairs;
    request_.progress = byte_progress;
    request_.notice = note_on_console;
    Findings findings(json_ ? nullptr : print_finding);
    check_runtime(note_on_console, interruption(), findings);
    if (!runtime_only_) check_installation(request_, findings, system_disk(), interruption());
    if (engine_.network != nullptr) check_group(*engine_.network, request_, !runtime_only_, findings, interruption());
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
  EngineOptions engine_;
  DoctorRequest request_;
  bool runtime_only_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_doctor_command() { return std::make_unique<DoctorCommand>(); }

namespace {

constexpr uint64_t kMegabyte = 1'000'000;
constexpr uint64_t kMaxTrialMegabytes = 1'000'000;

class DrivesCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.option(
        "PATH", "DIR", "A folder on each drive", [this](const std::string& given) { folders_.emplace_back(given); },
        Options::Count::kRepeated);
    options.real("--seconds", survey_.trial_seconds, 0.01, 600, "The length of a trial; a drive gets 12 (default: 1)");
    options.whole("--trial-mb", trial_megabytes_, 1, kMaxTrialMegabytes,
                  "Megabytes of files that trials need; a folder with less gets a trial file (default: 1 GiB)");
    options.flag("--json", json_, "Print one JSON object in place of the tables");
  }

  void check() const override {
    if (folders_.empty()) fail("PATH is required: a folder on each drive");
    if (folders_.size() > kMaxSurveyedPaths)
      fail("{} paths are more than the limit of {}", folders_.size(), kMaxSurveyedPaths);
  }

  int run() override {
    if (trial_megabytes_) survey_.sample_bytes = *trial_megabytes_ * kMegabyte;
    survey_.show_status = [](const std::string& line) { console().show_status(line); };
    const InterruptScope interrupts;
    const DriveSurvey survey = survey_drives(folders_, survey_, interruption());
    console().print(json_ ? format_survey_json(survey) : format_survey(survey));
    return 0;
  }

 private:
  std::vector<std::filesystem::path> folders_;
  std::optional<uint64_t> trial_megabytes_;
  SurveyOptions survey_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_drives_command() { return std::make_unique<DrivesCommand>(); }

namespace {

constexpr uint64_t kMaxJobs = 1024;

class UpgradeCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.whole("--jobs", jobs_, 1, kMaxJobs, "Compilers that run at once (default: one for each core)");
  }

  int run() override {
    const std::filesystem::path program = platform::program_path();
    if (program.empty()) fail("cannot find this program's file; in its checkout, run git pull and scripts/build");
    const InterruptScope interrupts(LongWork::Output::kFromChildren);
    upgrade(program, jobs_ > 0 ? jobs_ : usable_cores(), interruption(), note_on_console);
    return 0;
  }

 private:
  size_t jobs_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_upgrade_command() { return std::make_unique<UpgradeCommand>(); }

}  // namespace millrace
