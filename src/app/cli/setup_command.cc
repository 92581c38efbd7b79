#include <set>

#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/drive_option.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "install/setup/setup.h"

namespace millrace {
namespace {

void print_setup_plan(const SetupPlan& plan) {
  std::string text;
  if (plan.mode)
    text = plan.mode == SetupMode::kFull ? "full: all weights\n" : "stream: the trunk, and experts as needed\n";
  for (const SetupPlan::Part& part : plan.parts) {
    text += fmt::format("{} at {}: {} to download into {}\n", part.repository, part.commit.substr(0, 12),
                        part.fetch_bytes > 0 ? format_bytes(part.fetch_bytes) : "nothing", quote_path(part.folder));
  }
  for (const SetupPlan::Space& space : plan.spaces) {
    std::string folders;
    for (const std::filesystem::path& folder : space.folders)
      folders += (folders.empty() ? "" : ", ") + quote_path(folder);
    text += fmt::format("space in {}: {} needed, {} free\n", folders, format_bytes(space.needed_bytes),
                        format_bytes(space.free_bytes));
  }
  console().print(text);
}

class SetupCommand final : public Command {
 public:
  // With no drafters named, it sets up the model.
  explicit SetupCommand(std::vector<DraftModel> drafters) {
    request_.installs_model = drafters.empty();
    request_.drafters = std::move(drafters);
  }

  void declare(Options& options) override {
    declare_model_root(options, request_.model_root);
    if (request_.installs_model) {
      options.flag("--full", full_, "Download all weights (the default, if there is room)");
      options.flag("--stream", stream_, "Download the trunk, and fetch experts as they are needed");
      declare_drives(options, request_.drives, request_.replaced_drives);
      declare_disk_cache(options, request_.disk_cache_bytes);
      options.flag("--include-qwen", includes_qwen_, "Install the Qwen3 drafters too");
      options.flag("--no-dspark", omits_dspark_, "Leave out the DSpark drafter");
      options.flag("--no-pack", omits_packs_, "Leave the trunk unpacked, which saves disk space and costs speed");
    }
    options.flag("--dry-run", dry_run_, "Print what would be downloaded and the space it needs, and change nothing");
    options.flag("--check", check_, "Verify what is installed, and change nothing");
    options.whole("--workers", request_.workers, 1, kMaxDownloadWorkers, "Files to download at once (default: 8)");
    options.text("--repo", "OWNER/NAME", request_.repository,
                 "The repository on the Hub (default: as set up, or the release)");
    options.text("--revision", "REV", request_.revision,
                 "Its commit, branch or tag (default: as set up, or the pinned one)");
  }

  void check() const override {
    if (full_ && stream_) fail("--full and --stream exclude each other");
    if (dry_run_ && check_) fail("--dry-run and --check exclude each other");
  }

  int run() override {
    const InterruptScope interrupts;
    complete_request();
    console().announce("asking the Hub");
    DiskAccess disk;
    const std::vector<std::string> faults = set_up(request_, disk, interruption());
    console().clear_status();
    for (const std::string& fault : faults) console().print(fault + "\n");
    if (!faults.empty()) fail("{} files are not in order; mend each as its line says", faults.size());
    const std::string root = shell_word(std::filesystem::absolute(request_.model_root).native());
    console().print(check_                    ? "all that is installed is in order\n"
                    : dry_run_                ? "a dry run: nothing was changed\n"
                    : request_.installs_model ? fmt::format("ready; run: millrace chat --model-root {}\n", root)
                                              : "ready\n");
    return 0;
  }

 private:
  void complete_request() {
    if (full_ || stream_) request_.mode = full_ ? SetupMode::kFull : SetupMode::kStream;
    if (dry_run_ || check_) request_.action = check_ ? SetupRequest::Action::kCheck : SetupRequest::Action::kDryRun;
    if (request_.installs_model && !omits_dspark_) request_.drafters.push_back(DraftModel::kDspark);
    if (includes_qwen_)
      request_.drafters.insert(request_.drafters.end(), {DraftModel::kSmallQwen, DraftModel::kLargeQwen});
    // A repository that is named takes the place of the first drafter alone.
    if (!request_.installs_model && request_.repository) request_.drafters.resize(1);
    request_.packs = !omits_packs_;
    request_.measure_rate = measure_new_drive;
    request_.on_plan = print_setup_plan;
    request_.progress = byte_progress;
    // Placing and packing each look at the drives.
    request_.notice = [said = std::make_shared<std::set<std::string>>()](const std::string& line) {
      if (said->insert(line).second) console().note(line);
    };
  }

  SetupRequest request_;
  bool full_ = false;
  bool stream_ = false;
  bool includes_qwen_ = false;
  bool omits_dspark_ = false;
  bool omits_packs_ = false;
  bool dry_run_ = false;
  bool check_ = false;
};

}  // namespace

std::unique_ptr<Command> make_setup_command() { return std::make_unique<SetupCommand>(std::vector<DraftModel>()); }
std::unique_ptr<Command> make_dspark_setup_command() {
  return std::make_unique<SetupCommand>(std::vector{DraftModel::kDspark});
}
std::unique_ptr<Command> make_qwen_setup_command() {
  return std::make_unique<SetupCommand>(std::vector{DraftModel::kSmallQwen, DraftModel::kLargeQwen});
}

}  // namespace millrace
