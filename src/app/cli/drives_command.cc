#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/interrupt.h"
#include "measure/drive_report.h"

namespace millrace {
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

}  // namespace millrace
