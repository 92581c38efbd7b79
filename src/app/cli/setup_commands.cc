// The commands that download a model and lay it out on drives.

#include <algorithm>
#include <array>
#include <cctype>
#include <set>

#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/group_report.h"
#include "app/cli/group_session.h"
#include "app/terminal/console.h"
#include "base/units.h"
#include "install/placement/place.h"
#include "install/placement/planner.h"
#include "install/setup/setup.h"
#include "install/setup/warming.h"
#include "measure/drive_rate.h"

namespace millrace {
namespace {

constexpr double kLeastRate = 1e6;
constexpr double kMostRate = 1e12;

// "7.1", "7.1GB/s", "550M", "6.6 GiB/s".
std::optional<double> parse_rate(std::string text) {
  // Drive links are sold in bits, so "Gb" cannot be taken for bytes.
  if (text.find("Gb") != std::string::npos || text.find("Mb") != std::string::npos) return std::nullopt;
  text = lower_case(text);
  if (text.ends_with("/s")) text.resize(text.size() - 2);
  constexpr std::array<std::pair<std::string_view, double>, 7> kUnits = {
      {{"gib", 0x1p30}, {"mib", 0x1p20}, {"gb", 1e9}, {"mb", 1e6}, {"g", 1e9}, {"m", 1e6}, {"", 1e9}}};
  const auto [unit, scale] =
      *std::find_if(kUnits.begin(), kUnits.end(), [&](const auto& entry) { return text.ends_with(entry.first); });
  text.resize(text.size() - unit.size());
  if (text.ends_with(' ')) text.pop_back();
  const double rate = parse_real_number(text).value_or(0) * scale;
  if (rate < kLeastRate || rate > kMostRate) return std::nullopt;
  return rate;
}

DriveRequest parse_drive(const std::string& text) {
  const size_t equals = text.rfind('=');
  std::error_code ignored;
  if (equals == std::string::npos || std::filesystem::is_directory(text, ignored)) return {text};
  const std::optional<double> rate = parse_rate(text.substr(equals + 1));
  if (!rate) {
    fail("{} is not a rate from 1 MB/s to 1000 GB/s, such as 7.1 (GB/s) or 550MB/s", quote(text.substr(equals + 1)));
  }
  return {text.substr(0, equals), rate};
}

// --drive PATH[=RATE] and --replace-drive PATH, which may be repeated.
void declare_drives(Options& options, std::vector<DriveRequest>& drives, std::vector<std::filesystem::path>& replaced) {
  options.option(
      "--drive", "PATH[=RATE]", "A folder on a drive, and its GB/s (default: measured). Give every drive to be used",
      [&drives](const std::string& text) { drives.push_back(parse_drive(text)); }, Options::Count::kRepeated);
  options.option(
      "--replace-drive", "PATH", "The drive that was at PATH is gone for good, and what is there now takes its place",
      [&replaced](const std::string& text) { replaced.push_back(parse_drive(text).path); }, Options::Count::kRepeated);
}

double parse_copies(const std::string& text) {
  if (text == "max") return kCopiesThatFit;
  const double copies = parse_real_number(text).value_or(0);
  if (copies < 1 || copies > kMaxDrives) fail("{} is neither max nor a number from 1 to {}", quote(text), kMaxDrives);
  return copies;
}

// For a drive that was given no rate.
double measure_new_drive(const std::filesystem::path& folder) {
  console().note(fmt::format("measuring {}", quote_path(folder)));
  return measure_drive_rate(folder, interruption());
}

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

class SetupCommand final : public GroupCommand {
 public:
  // With no drafters named, it sets up the model.
  explicit SetupCommand(std::vector<DraftModel> drafters) {
    request_.installs_model = drafters.empty();
    request_.drafters = std::move(drafters);
  }

  void declare(Options& options) override {
    declare_model_root(options, engine_.model_root, &request_.family);
    if (request_.installs_model) {
      options.flag("--full", full_, "Download all weights (the default, if there is room)");
      options.flag("--stream", stream_, "Download the trunk, and fetch experts as they are needed");
      declare_drives(options, request_.drives, request_.replaced_drives);
      declare_disk_cache(options, request_.disk_cache_bytes);
      declare_host_seconds(options);
      options.option("--copies", "N", "Under mpirun, the homes of each expert, such as 1.5, or max (default: up to 2)",
                     [this](const std::string& text) { copies_ = parse_copies(text); });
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

  EngineOptions& engine_options() override { return engine_; }

  int lead() override {
    const InterruptScope interrupts;
    complete_request();
    const bool makes_shares =
        engine_.network != nullptr && engine_.network->size() > 1 && request_.installs_model && !check_;
    if (copies_ && !makes_shares)
      fail("--copies divides the experts among hosts; start setup with mpirun, or use place");
    const bool is_whole = makes_shares && has_every_expert();
    if (makes_shares && !full_ && !is_whole && !request_.drives.empty())
      fail("a share lies in the model's folder, and not on --drive; add --full to keep a whole copy there, or drop it");
    if (makes_shares && !full_) request_.mode = SetupMode::kStream;
    console().announce("asking the Hub");
    DiskAccess disk;
    const std::vector<std::string> faults =
        is_whole && !full_ ? std::vector<std::string>() : set_up(request_, disk, interruption());
    if (makes_shares) hand_out(is_whole);
    console().clear_status();
    for (const std::string& fault : faults) console().print(fault + "\n");
    if (!faults.empty()) fail("{} files are not in order; mend each as its line says", faults.size());
    const std::string root = shell_word(std::filesystem::absolute(request_.model_root).native());
    console().print(check_                    ? "all that is installed is in order\n"
                    : dry_run_                ? "a dry run: nothing was changed\n"
                    : request_.installs_model ? fmt::format("ready; {}run: millrace chat --model-root {}\n",
                                                            makes_shares ? "under mpirun, " : "", root)
                                              : "ready\n");
    return 0;
  }

 private:
  bool has_every_expert() const try {
    return !open_stored_model(request_.model_root, {.trunk_matrices = MatrixForm::kShipped, .purpose = OpenFor::kLook})
                .downloads;
  } catch (const Error&) {
    return false;
  }

  void hand_out(bool is_whole) {
    if (dry_run_ && !is_whole) return console().note("the hosts' shares are planned once this one has the trunk");
    hand_out_shares(
        *engine_.network,
        {request_.model_root, copies_, dry_run_, [this](uint64_t size_bytes) { return measure_drives(size_bytes); },
         [](std::span<const HostShare> shares) { console().print(shares_text(shares)); }, byte_progress,
         request_.notice},
        interruption());
  }

  void complete_request() {
    request_.model_root = engine_.model_root;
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
    // Placing and packing both look at the drives and would give the same notices, so each line is shown once.
    request_.notice = [said = std::make_shared<std::set<std::string>>()](const std::string& line) {
      if (said->insert(line).second) console().note(line);
    };
  }

  EngineOptions engine_;
  SetupRequest request_;
  std::optional<double> copies_;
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

namespace {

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

namespace {

class IndexCommand final : public Command {
 public:
  void declare(Options& options) override { declare_model_root(options, model_root_); }

  int run() override {
    const InterruptScope interrupts;
    DiskAccess disk;
    const uint64_t read_bytes = index_shards(model_root_, disk, byte_progress("indexing"), note_on_console);
    console().note(read_bytes > 0 ? fmt::format("indexed {}; reads of {} are checked against its table from now on",
                                                format_bytes(read_bytes), quote_path(model_root_))
                                  : fmt::format("{} has all its checksums already", quote_path(model_root_)));
    return 0;
  }

 private:
  std::filesystem::path model_root_;
};

}  // namespace

std::unique_ptr<Command> make_index_command() { return std::make_unique<IndexCommand>(); }

namespace {

constexpr uint64_t kMaxCount = std::numeric_limits<uint32_t>::max();

class WarmCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, model_root_);
    options.option(
        "--trace", "FILE", "Routes from run --router-trace (repeatable; default: the saved usage counts)",
        [this](const std::string& path) { traces_.emplace_back(path); }, Options::Count::kRepeated);
    options.whole("--show", shown_, 0, kMaxCount, "List this many of the most used missing experts (default: 20)");
    options.whole("--fetch", fetched_, 0, kMaxCount, "Download this many of them (default: none)");
    options.whole("--workers", workers_, 1, kMaxDownloadWorkers, "Experts to download at once (default: 8)");
    declare_disk_cache(options, downloads_.disk_cache_bytes);
  }

  int run() override {
    const InterruptScope interrupts;
    const Notice note = note_on_console;
    const StoredModel model = open_stored_model(
        model_root_, {.trunk_matrices = MatrixForm::kShipped, .purpose = OpenFor::kLook, .downloads = downloads_});
    UsageCounts counts(model.config);
    if (traces_.empty())
      counts = load_usage_counts(default_usage_path(model.config, model.catalogue), model.config, note);
    for (const std::filesystem::path& trace : traces_) count_trace(trace, counts);
    const std::vector<RankedExpert> ranked =
        model.downloads ? rank_missing_experts(*model.downloads, counts) : std::vector<RankedExpert>();
    if (ranked.empty()) {
      note(!model.downloads ? "every expert is on disk" : "every expert that is known to have been used is on disk");
      return 0;
    }
    print_ranking(ranked, expert_layout(model.config.moe).size_bytes);

    const size_t wanted = std::min(fetched_, ranked.size());
    const size_t count = std::min(wanted, model.downloads->fetcher().kept().room_in_experts());
    if (count < wanted)
      note(fmt::format("the disk cache has room for {} more; raise --disk-cache or free some space", count));
    if (count == 0) return 0;
    Background background(workers_, note, interruption());
    fetch_experts(model, std::span(ranked).first(count), background, byte_progress("downloading"));
    note(fmt::format("fetched {} experts", count));
    return 0;
  }

 private:
  void print_ranking(std::span<const RankedExpert> ranked, uint64_t expert_bytes) const {
    console().note(
        fmt::format("{} used experts are not on disk: {}", ranked.size(), format_bytes(ranked.size() * expert_bytes)));
    if (shown_ == 0) return;
    std::string table = "layer  expert  uses\n";
    for (const RankedExpert& entry : ranked.first(std::min(shown_, ranked.size()))) {
      table += fmt::format("{:5}  {:6}  {:4}\n", entry.id.layer, entry.id.expert, entry.uses);
    }
    console().print(table);
  }

  std::filesystem::path model_root_;
  std::vector<std::filesystem::path> traces_;
  size_t shown_ = 20;
  size_t fetched_ = 0;
  size_t workers_ = 8;
  DownloadOptions downloads_;
};

}  // namespace

std::unique_ptr<Command> make_warm_command() { return std::make_unique<WarmCommand>(); }

}  // namespace millrace
