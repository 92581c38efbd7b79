#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/drive_option.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "install/placement/place.h"
#include "install/placement/planner.h"

namespace millrace {
namespace {

double parse_copies(const std::string& text) {
  if (text == "max") return kCopiesThatFit;
  const double copies = parse_real_number(text).value_or(0);
  if (copies < 1 || copies > kMaxDrives) fail("{} is neither max nor a number from 1 to {}", quote(text), kMaxDrives);
  return copies;
}

void print_plan(const PlanSummary& plan) {
  constexpr const char* kRow = "{:>11}  {:>9}  {:>9}  {:>6}  {}\n";
  std::string table = fmt::format(fmt::runtime(kRow), "rate", "before", "after", "share", "drive");
  double stored_bytes = 0;
  for (const PlanSummary::Drive& drive : plan.drives) stored_bytes += static_cast<double>(drive.bytes_after);
  for (const PlanSummary::Drive& drive : plan.drives) {
    table += fmt::format(
        fmt::runtime(kRow), drive.bytes_per_second > 0 ? format_rate(drive.bytes_per_second) : "leaves",
        format_bytes(drive.bytes_before), format_bytes(drive.bytes_after),
        fmt::format("{:.1f}%", 100 * static_cast<double>(drive.bytes_after) / stored_bytes), drive.path.native());
  }
  table += fmt::format("{:.2f} copies of {}; {} to write{}\n", stored_bytes / static_cast<double>(plan.model_bytes),
                       format_bytes(plan.model_bytes),
                       plan.bytes_to_write > 0 ? format_bytes(plan.bytes_to_write) : "nothing",
                       plan.shards_to_remove > 0 ? fmt::format("; shards to remove: {}", plan.shards_to_remove) : "");
  console().print(table);
}

class PlaceCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, request_.model_root);
    declare_drives(options, request_.drives, request_.replaced_drives);
    options.option("--copies", "N", "Copies of each weight, such as 2 or 1.3, or max (default: as before, or 1)",
                   [this](const std::string& text) { request_.copies = parse_copies(text); });
    options.flag("--move", request_.move, "Remove each shard once all of it is placed and verified");
    options.flag("--dry-run", request_.dry_run, "Print the plan and change nothing");
    options.flag("--restore", restore_, "Write moved shards back, and delete the placement");
  }

  void check() const override {
    if (!restore_ && request_.drives.empty()) fail("--drive is required");
    if (restore_ && (!request_.drives.empty() || !request_.replaced_drives.empty() || request_.copies ||
                     request_.move || request_.dry_run)) {
      fail("--restore goes with no option but --model-root");
    }
  }

  int run() override {
    const InterruptScope interrupts;
    request_.notice = note_on_console;
    request_.progress = byte_progress;
    request_.on_plan = print_plan;
    request_.measure_rate = measure_new_drive;
    const std::string root = quote_path(request_.model_root);
    DiskAccess disk;
    if (restore_) {
      restore_shards(request_, disk);
      console().note(fmt::format("{} has its shards and no placement", root));
    } else if (!place_model(request_, disk)) {
      console().note("all is placed, but a running model keeps the old copies; run this again once it has ended");
    } else {
      console().note(request_.dry_run ? "a dry run: nothing was changed"
                                      : fmt::format("placed; --model-root {} now reads from these drives", root));
    }
    return 0;
  }

 private:
  PlaceRequest request_;
  bool restore_ = false;
};

}  // namespace

std::unique_ptr<Command> make_place_command() { return std::make_unique<PlaceCommand>(); }

}  // namespace millrace
