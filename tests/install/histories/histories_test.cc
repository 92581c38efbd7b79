// Seeded sequences of what users do, and of what befalls their drives.

#include "base/system.h"
#include "install/doctor/doctor.h"
#include "install/histories/household.h"
#include "install/histories/hub_process.h"
#include "install/packing/pack_trunk.h"
#include "install/setup/setup.h"
#include "storage/formats/manifest.h"
#include "storage/inventory/inventory.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;
using Fault = FaultyDisk::Fault;

constexpr size_t kStepsPerHistory = 12;
constexpr size_t kMostInstallations = 3;

using Tally = std::map<std::string, size_t>;

class History {
 public:
  History(uint64_t seed, Tally& tally) : random_(seed), tally_(tally) {
    house_.disk.has_holes = !one_in(3);
    const bool is_tuned = one_in(2);
    house_.installations = {{house_.new_root(), is_tuned ? &tuned_weights() : &released_weights()}};
    if (is_tuned || one_in(2)) {
      fs::copy(house_.installations[0].weights->folder, house_.installations[0].root);
      place(house_.installations[0]);
    } else {
      install(house_.installations[0]);
    }
  }

  void run() {
    for (size_t step = 0; step < kStepsPerHistory && !::testing::Test::HasFailure(); ++step) {
      take_step(house_.installations[random_.below(house_.installations.size())]);
      house_.expect_right_or_refused();
    }
    for (const char* drive : Household::kDrives) house_.mount(drive);
    for (const Installation& installation : house_.installations) finish(installation);
  }

  const std::string& story() const { return story_; }

 private:
  bool one_in(uint64_t count) { return random_.below(count) == 0; }
  const char* any_drive() { return Household::kDrives.at(random_.below(Household::kDrives.size())); }

  void tell(const std::string& kind, const std::string& detail) {
    ++tally_[kind];
    story_ += fmt::format("\n{} {}", kind, detail);
  }

  void take_step(Installation& installation) {
    using Step = void (History::*)(Installation&);
    constexpr std::array<Step, 18> kSteps = {
        &History::install, &History::install, &History::place,        &History::place,   &History::place,
        &History::place,   &History::pack,    &History::repair,       &History::repair,  &History::restore,
        &History::restore, &History::copy,    &History::copy,         &History::unmount, &History::remount,
        &History::rename,  &History::lose,    &History::replace_drive};
    (this->*kSteps.at(random_.below(kSteps.size())))(installation);
  }

  // Runs one of Millrace's commands, perhaps into a kill or a full disk.
  void command(const Installation& installation, const std::string& kind, const std::string& options,
               const std::function<void()>& work) {
    tell(kind, installation.root.filename().native() + options);
    Household::Holdings before = house_.holdings();
    before.whole.erase(std::exchange(may_shrink_, {}));
    house_.disk.arm(one_in(3) ? (one_in(4) ? Fault::kFull : Fault::kKill) : Fault::kNone, random_.next(), 40);
    try {
      work();
    } catch (const Killed&) {
      tell("killed", "");
    } catch (const Error& error) {
      tell(house_.disk.has_struck() ? "disk full" : "refused", error.what());
      EXPECT_THAT(error.what(), HasSubstr("; "));
    }
    house_.disk.arm(Fault::kNone);
    // Set-up took it for the Hub's, and runs say to delete that record.
    if (installation.weights == &tuned_weights()) fs::remove(installation.root / kOriginName);

    const Household::Holdings after = house_.holdings();
    EXPECT_THAT(after.whole, ::testing::IsSupersetOf(before.whole));
    // A drive's free pages may hold the last bytes of an installation that the user has lost.
    if (!has_lost_tuned_bytes_) {
      EXPECT_THAT(after.tuned_extents, ::testing::IsSupersetOf(before.tuned_extents));
    }
  }

  // A user gives a drive that is not mounted only by habit, so only one that the installation is known to be on.
  std::string choose_drives(const Installation& installation, std::vector<DriveRequest>& drives,
                            std::vector<Path>& replaced) {
    std::string words;
    const bool confirms = !one_in(3);
    for (const char* name : Household::kDrives) {
      const Path path = house_ / name;
      if (one_in(2) || (!house_.is_mounted(name) && !is_placed_on(installation, path))) continue;
      drives.push_back({path, 1e9 * static_cast<double>(1 + random_.below(4))});
      words += fmt::format(" --drive {}", name);
      if (!confirms || !house_.is_mounted(name) || !replaced_.contains(name)) continue;
      replaced.push_back(path);
      words += " (replaced)";
    }
    if ((drives.empty() || one_in(3)) && !is_absent(installation.root)) {
      fs::create_directory(installation.root / "inner");
      drives.push_back({installation.root / "inner", 2e9});
      replaced.push_back(drives.back().path);
      words += " --drive inner";
    }
    return words;
  }

  static bool is_placed_on(const Installation& installation, const Path& path) try {
    return std::ranges::any_of(take_inventory(installation.root).drives, [&](const Inventory::Drive& drive) {
      return drive.recorded_path == path && drive.was_labelled;
    });
  } catch (const Error&) {
    return false;
  }

  static bool is_settled(const Path& root) try {
    return read_manifest(root / kManifestName).settled;
  } catch (const Error&) {
    return false;
  }

  static SetupRequest setup_request(const Installation& installation) {
    return {
        .model_root = installation.root, .packs = false, .workers = 1, .measure_rate = [](const Path&) { return 1e9; }};
  }

  void install(Installation& installation) {
    // With nothing of the fine-tune left in its folder, set-up installs the Hub's model, as it is asked to.
    if (installation.weights == &tuned_weights() && is_absent(installation.root / kManifestName) &&
        is_absent(installation.root / "millrace.owner") &&
        is_absent(installation.root / "model-00001-of-000004.safetensors")) {
      return;
    }
    SetupRequest request = setup_request(installation);
    request.mode = one_in(4) ? SetupMode::kStream : SetupMode::kFull;
    std::string words = request.mode == SetupMode::kStream ? " --stream" : "";
    if (one_in(2)) words += choose_drives(installation, request.drives, request.replaced_drives);
    // To stream without a drive is to give up its experts, which the Hub has.
    const bool gives_up_experts =
        request.mode == SetupMode::kStream && !request.drives.empty() &&
        !std::ranges::all_of(Household::kDrives, [&](const char* name) { return house_.is_mounted(name); });
    if (gives_up_experts && installation.weights == &released_weights()) may_shrink_ = installation.root;
    command(installation, "setup", words, [&] { set_up(request, house_.disk); });
  }

  PlaceRequest place_request(const Installation& installation) const {
    return {
        .model_root = installation.root, .usage_path = house_ / "home/usage", .batch_bytes = 128 * kKiB, .threads = 1};
  }

  void place(Installation& installation) {
    PlaceRequest request = place_request(installation);
    std::string words = choose_drives(installation, request.drives, request.replaced_drives);
    request.copies = request.drives.size() > 1 && one_in(3) ? 2 : 1;
    request.move = !one_in(3);
    words += fmt::format(" --copies {}{}", *request.copies, request.move ? " --move" : "");
    command(installation, "place", words, [&] { place_model(request, house_.disk); });
  }

  void restore(Installation& installation) {
    command(installation, "restore", "", [&] { restore_shards(place_request(installation), house_.disk); });
  }

  void pack(Installation& installation) {
    command(installation, "pack", "",
            [&] { pack_trunk({.model_root = installation.root, .threads = 1}, house_.disk); });
  }

  void repair(Installation& installation) {
    DoctorRequest request{.model_root = installation.root, .is_deep = true, .repairs = true};
    // It is in the household, so its bytes are watched.
    if (one_in(3) && !is_absent(house_ / "home/tuned")) request.mirrors = {house_ / "home/tuned"};
    command(installation, "repair", request.mirrors.empty() ? "" : " --mirror tuned", [&] {
      Findings findings([&](const Finding& finding) {
        if (finding.status == Finding::Status::kProblem)
          story_ += fmt::format("\n  {}; {}", finding.detail, finding.remedy);
        EXPECT_TRUE(finding.status != Finding::Status::kProblem || !finding.remedy.empty()) << finding.detail;
      });
      check_installation(request, findings, house_.disk, Cancellation::never());
    });
  }

  void copy(Installation& installation) {
    if (house_.installations.size() == kMostInstallations || is_absent(installation.root)) return;
    const bool is_mirror = one_in(4) && is_absent(house_ / "home/tuned");
    const Installation made = is_mirror ? Installation{house_ / "home/tuned", &tuned_weights()}
                                        : Installation{house_.new_root(), installation.weights};
    tell("copy", fmt::format("{} to {}", is_mirror ? "the fine-tune" : installation.root.filename().native(),
                             made.root.filename().native()));
    fs::copy(is_mirror ? made.weights->folder : installation.root, made.root, fs::copy_options::recursive);
    house_.installations.push_back(made);
  }

  void rename(Installation& installation) {
    if (is_absent(installation.root)) return;
    const Path root = house_.new_root();
    tell("rename", fmt::format("{} to {}", installation.root.filename().native(), root.filename().native()));
    fs::rename(std::exchange(installation.root, root), root);
  }

  void unmount(Installation&) {
    const char* drive = any_drive();
    tell("unmount", drive);
    house_.unmount(drive);
  }

  void remount(Installation&) {
    tell("remount", "");
    for (const char* drive : Household::kDrives) house_.mount(drive);
  }

  void replace_drive(Installation&) {
    const char* drive = any_drive();
    tell("replace", drive);
    house_.mount(drive);
    fs::remove_all(house_ / drive);
    fs::create_directory(house_ / drive);
    replaced_.insert(drive);
    has_lost_tuned_bytes_ = true;
  }

  void lose(Installation& installation) {
    if (is_absent(installation.root / kManifestName)) return;
    std::vector<Path> paths = {installation.root, installation.root / kManifestName, installation.root / "config.json",
                               installation.root / kOriginName, installation.root / "millrace.owner"};
    const Path folder =
        drive_folder(house_ / any_drive(), peek_placement_id(installation.root / kManifestName).value_or(0));
    for (const std::string_view name : {kDataName, kDataName, kLabelName, kManifestName})
      paths.push_back(folder / name);
    const Path& path = paths[random_.below(paths.size())];
    if (is_absent(path)) return;
    // With the folder would go every trace of a fine-tune that is not placed yet, and set-up then installs the Hub's
    // model.
    if (path == installation.root && installation.weights == &tuned_weights() && !is_settled(installation.root)) return;
    const bool is_cut = fs::is_regular_file(path) && one_in(2);
    tell(is_cut ? "cut short" : "lose", path.lexically_relative(house_ / ""));
    is_cut ? fs::resize_file(path, fs::file_size(path) / 2) : void(fs::remove_all(path));
    has_lost_tuned_bytes_ |=
        path == installation.root || path.filename() == kDataName || path.filename() == kManifestName;
  }

  // Each gives its own logits or an error. One of the Hub's model gives them once set-up has mended it.
  void finish(const Installation& installation) {
    SCOPED_TRACE(installation.root.filename());
    try {
      EXPECT_EQ(logits_in(installation.root), installation.weights->logits);
      return tell("ran", installation.root.filename());
    } catch (const Error& error) {
      tell("did not run", error.what());
      if (installation.weights == &tuned_weights()) return;
    }
    try {
      mend(installation);
      EXPECT_EQ(logits_in(installation.root), installation.weights->logits);
      tell("mended", installation.root.filename());
    } catch (const Error& error) {
      ADD_FAILURE() << "not mended: " << error.what();
    }
  }

  // As the errors say: it replaces a manifest that is out of date, and deletes a record that is damaged.
  void mend(const Installation& installation) {
    SetupRequest request = setup_request(installation);
    const Path drive = house_ / "home" / (installation.root.filename().native() + "-drive");
    fs::create_directory(drive);
    request.drives = {{drive, 1e9}};
    for (size_t tries = 0;; ++tries) {
      try {
        set_up(request, house_.disk);
        return;
      } catch (const Error& error) {
        const std::string line = error.what();
        tell("followed", line);
        const std::string named = line.substr(1, line.find('\'', 1) - 1);
        if (tries < 3 && line.find("; replace it with '") != std::string::npos) {
          const size_t begin = line.rfind('\'', line.size() - 2) + 1;
          write_bytes(named, read_bytes(line.substr(begin, line.size() - 1 - begin)));
        } else if (tries < 3 && line.find("delete it and run millrace setup") != std::string::npos) {
          fs::remove(named);
        } else if (tries < 3 && line.find("millrace.origin' and run millrace setup") != std::string::npos) {
          fs::remove(installation.root / kOriginName);
        } else if (tries < 3 && line.find("millrace.owner' and run millrace setup") != std::string::npos) {
          fs::remove(installation.root / "millrace.owner");
        } else {
          throw;
        }
      }
    }
  }

  Random random_;
  Tally& tally_;
  Household house_;
  std::set<std::string> replaced_;
  bool has_lost_tuned_bytes_ = false;
  Path may_shrink_;  // In the next command.
  std::string story_;
};

TEST(HistoryFaults, LeaveEachInstallationItsOwnWeightsAndLoseNothing) {
  const HubProcess hub(released_weights().folder);
  ASSERT_NE(released_weights().logits, tuned_weights().logits);
  const uint64_t first = std::stoul(environment_variable("MILLRACE_FIRST_SEED").value_or("0"));
  const uint64_t seeds = fault_seeds(60);
  Tally tally;
  for (uint64_t seed = first; seed < first + seeds; ++seed) {
    History history(seed, tally);
    try {
      history.run();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    ASSERT_FALSE(HasFailure()) << "seed " << seed << ":" << history.story();
  }
  for (const auto& [kind, count] : tally) fmt::print("{:>8} {}\n", count, kind);
  for (const char* kind :
       {"setup", "place", "pack", "repair", "restore", "copy", "unmount", "replace", "killed", "mended"}) {
    EXPECT_TRUE(seeds < 60 || tally[kind] > 0) << kind;
  }
}

}  // namespace
}  // namespace millrace
