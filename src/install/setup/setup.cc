#include "install/setup/setup.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "install/packing/pack_trunk.h"
#include "storage/checkpoint/releases.h"
#include "storage/formats/locks.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;
using Action = SetupRequest::Action;

PinnedRepository pinned_drafter(DraftModel drafter, ModelFamily family) {
  if (drafter == DraftModel::kDspark) return release_of(family).dspark;
  if (drafter == DraftModel::kSmallQwen) return {"Qwen/Qwen3-0.6B-Base", "da87bfb608c14b7cf20ba1ce41287e8de496c0cd"};
  return {"Qwen/Qwen3-1.7B-Base", "ea980cb0a6c2ae4b936e82123acc929f1cec04c1"};
}

// For the records, the tables and the file system's own needs.
constexpr uint64_t kMarginDivisor = 500;

File wait_for_turn(const fs::path& root, const Notice& notice, const Cancellation& cancellation) {
  constexpr double kPatienceSeconds = 0.1;
  create_folder(root);
  prepare_for_writing(root);
  File lock = File::open_for_update(root / kSetupLockName);
  for (bool has_told = false; try_lock(lock.descriptor(), LockKind::kExclusive, kPatienceSeconds).is_refused;) {
    if (!std::exchange(has_told, true)) notice(fmt::format("waiting for another setup in {}", quote_path(root)));
    cancellation.throw_if_requested();
  }
  return lock;
}

void recover_folder(const SetupRequest& request, DiskAccess& disk) {
  std::vector<fs::path> drives;
  drives.reserve(request.drives.size());
  for (const DriveRequest& drive : request.drives) drives.push_back(drive.path);
  // The folder of one model may have been deleted to make way for another.
  for (const LostFile& file : find_lost_files(request.model_root, drives)) {
    const auto origin = file.path.filename() == kOriginName ? read_origin(file.spare.parent_path()) : std::nullopt;
    if (origin && request.repository.value_or(origin->repository) != origin->repository) return;
    if (origin && request.family && family_in(file.spare.parent_path()) != request.family) return;
  }
  mend_or_name_lost_files(
      {.model_root = request.model_root, .dry_run = request.action != Action::kInstall, .notice = request.notice},
      drives, disk);
}

class Setup {
 public:
  Setup(const SetupRequest& request, DiskAccess& disk, const Cancellation& cancellation)
      : request_(request),
        cancellation_(cancellation),
        background_(request.workers, request.notice, cancellation),
        context_{background_, disk, request.progress, request.notice},
        family_(request.family.value_or(family_in(request.model_root).value_or(ModelFamily::kK3))) {
    if (request.installs_model) {
      const PinnedRepository pinned = release_of(family_).weights;
      auto model = std::make_unique<ModelSetup>(
          PlaceRequest{.model_root = request.model_root,
                       .drives = request.drives,
                       .replaced_drives = request.replaced_drives,
                       .measure_rate = request.measure_rate},
          RepositoryChoice{pinned.name, pinned.commit, request.repository, request.revision}, context_);
      model_ = model.get();
      family_ = model->config().family();
      if (request.family.value_or(family_) != family_) {
        fail("{} is {}, not {}; check --repo, or choose another --model-root", quote(model->origin().repository),
             release_of(family_).title, release_of(*request.family).title);
      }
      if (request.disk_cache_bytes) model->set_disk_cache(*request.disk_cache_bytes);
      parts_.push_back(std::move(model));
    }
    for (const DraftModel drafter : request.drafters) add_drafter(drafter);
  }

  std::vector<std::string> check() {
    if (model_ != nullptr) model_->set_mode(request_.mode.value_or(SetupMode::kStream));
    std::vector<std::string> faults;
    for (const auto& part : parts_) {
      for (std::string& fault : part->check()) faults.push_back(std::move(fault));
    }
    return faults;
  }

  void plan() {
    SetupPlan plan = plan_for(request_.mode.value_or(SetupMode::kFull));
    if (const SetupPlan::Space* space = short_space(plan); space != nullptr && model_ != nullptr && !request_.mode) {
      request_.notice(
          fmt::format("a full installation {}, so experts will be fetched as they are needed", describe(*space)));
      plan = plan_for(SetupMode::kStream);
    }
    if (request_.on_plan) request_.on_plan(plan);
    if (const SetupPlan::Space* space = short_space(plan)) {
      fail("set-up {}; free some space, or choose {}", describe(*space),
           plan.mode == SetupMode::kFull ? "--stream, more drives with --drive, or another --model-root"
                                         : "another --model-root");
    }
  }

  void install() {
    for (const auto& part : parts_) part->download();
    if (model_ == nullptr || !request_.packs) return;
    try {
      pack_trunk({.model_root = request_.model_root, .progress = request_.progress, .notice = request_.notice},
                 context_.disk, cancellation_);
    } catch (const UnreadableWeight&) {
      throw;
    } catch (const Error& error) {
      request_.notice(
          fmt::format("the model runs, but its trunk is not packed: {}, then run millrace pack", error.what()));
    }
  }

 private:
  void add_drafter(DraftModel drafter) {
    const PinnedRepository pinned = pinned_drafter(drafter, family_);
    const fs::path folder = drafter_folder(request_.model_root, drafter);
    // Nobody asked for this one by name, and the model runs without it.
    const bool is_optional = model_ != nullptr && drafter == DraftModel::kDspark;
    if (is_optional && request_.action == Action::kCheck && is_absent(folder)) return;
    RepositoryChoice choice{pinned.name, pinned.commit};
    if (model_ == nullptr) choice = {pinned.name, pinned.commit, request_.repository, request_.revision};
    try {
      parts_.push_back(std::make_unique<FolderSetup>(folder, choice, context_));
    } catch (const Error& error) {
      if (!is_optional) throw;
      request_.notice(fmt::format("DSpark is left out, and millrace setup-dspark adds it later: {}", error.what()));
    }
  }

  SetupPlan plan_for(SetupMode mode) {
    SetupPlan plan;
    if (model_ != nullptr) model_->set_mode(*(plan.mode = mode));
    const fs::path root = nearest_existing(request_.model_root);
    SetupPlan::Space own{{request_.model_root}, 0, context_.disk.free_bytes(root)};
    SetupPlan::Space placed;
    for (const auto& part : parts_) {
      const SpaceNeed need = part->need();
      plan.parts.push_back({part->origin().repository, part->origin().commit, part->folder(), need.fetch_bytes});
      own.needed_bytes += need.folder_bytes + need.folder_bytes / kMarginDivisor;
      placed.needed_bytes += need.placed_bytes + need.placed_bytes / kMarginDivisor;
    }
    plan.spaces = {own};
    if (model_ == nullptr || model_->drives().empty()) return plan;
    std::set<uint64_t> devices;
    for (const DriveRequest& drive : model_->drives()) {
      placed.folders.push_back(drive.path);
      if (devices.insert(context_.disk.device(drive.path)).second)
        placed.free_bytes += context_.disk.free_bytes(drive.path);
    }
    if (devices.contains(context_.disk.device(root)))
      placed.free_bytes -= std::min(placed.free_bytes, own.needed_bytes);
    plan.spaces.push_back(placed);
    return plan;
  }

  static const SetupPlan::Space* short_space(const SetupPlan& plan) {
    const auto found = std::find_if(plan.spaces.begin(), plan.spaces.end(), [](const SetupPlan::Space& space) {
      return space.needed_bytes > space.free_bytes;
    });
    return found == plan.spaces.end() ? nullptr : &*found;
  }

  static std::string describe(const SetupPlan::Space& space) {
    return fmt::format("needs {} {}, with only {} free", format_bytes(space.needed_bytes),
                       space.folders.size() > 1 ? "on the drives" : "in " + quote_path(space.folders.front()),
                       format_bytes(space.free_bytes));
  }

  const SetupRequest& request_;
  const Cancellation& cancellation_;
  Background background_;
  SetupContext context_;
  ModelFamily family_;
  std::vector<std::unique_ptr<FolderSetup>> parts_;
  ModelSetup* model_ = nullptr;  // The first part, if the model is one.
};

}  // namespace

std::vector<std::string> set_up(const SetupRequest& request, DiskAccess& disk, const Cancellation& cancellation) {
  // Before the folder is made, since it may be missing only because its drive is.
  if (request.installs_model && is_absent(request.model_root)) recover_folder(request, disk);
  std::optional<File> lock;
  if (request.action == Action::kInstall) lock = wait_for_turn(request.model_root, request.notice, cancellation);
  if (request.installs_model) recover_folder(request, disk);
  Setup setup(request, disk, cancellation);
  if (request.action == Action::kCheck) return setup.check();
  setup.plan();
  if (request.action == Action::kInstall) setup.install();
  return {};
}

}  // namespace millrace
