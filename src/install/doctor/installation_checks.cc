#include <algorithm>
#include <map>

#include "base/error.h"
#include "engine/memory_plan.h"
#include "engine/text/tokenizer.h"
#include "install/doctor/audit.h"
#include "install/packing/pack_trunk.h"
#include "install/placement/drive_choice.h"
#include "install/setup/setup.h"
#include "storage/formats/pack_file.h"
#include "storage/inventory/learned_checksums.h"
#include "storage/inventory/recovery.h"
#include "storage/reading/downloading_map.h"
#include "storage/reading/packed_model.h"
#include "storage/reading/tower_files.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRepair = "run millrace doctor --repair";

bool is_verified(const OriginFile& file) { return file.state == OriginFile::State::kVerified; }

class Examination {
 public:
  Examination(const DoctorRequest& request, Findings& findings, DiskAccess& disk, const Cancellation& cancellation)
      : request_(request), root_(request.model_root), findings_(findings), cancellation_(cancellation), disk_(disk) {}

  void run() {
    if (request_.repairs) findings_.attempt("files", [&] { put_back_spares(); });
    findings_.attempt("files", [&] { check_small_files(); });
    if (request_.repairs) findings_.attempt("weights", [&] { restore_what_is_missing(); });
    std::optional<StoredModel> model;
    if (findings_.attempt("weights", [&] { model = open_weights(); }) && model) {
      findings_.attempt("tokenizer", [&] { check_tokenizer(); });
      findings_.attempt("memory", [&] { plan_memory(model->config, model->catalogue, find_host_budget({}, {})); });
      findings_.attempt("drives", [&] { check_drives(*model); });
      if (findings_.attempt("weights", [&] { check_weights(*model); }) && request_.is_deep) {
        findings_.attempt("weights", [&] { compare_published_digests(); });
      }
      findings_.attempt("images", [&] { check_tower(); });
      if (model->downloads) findings_.attempt("fetched experts", [&] { check_kept_experts(*model); });
      for (const MatrixForm form : {MatrixForm::kPacked, MatrixForm::kInt8}) {
        findings_.attempt("packs", [&] { check_packs(*model, form); });
      }
    }
    for (const DraftModel drafter : {DraftModel::kDspark, DraftModel::kSmallQwen, DraftModel::kLargeQwen}) {
      findings_.attempt("drafters", [&] { check_drafter(drafter); });
    }
  }

 private:
  // For the model, or else for that drafter. Set-up fetches only what is missing or distrusted.
  void set_up_again(std::optional<DraftModel> drafter = std::nullopt) {
    SetupRequest setup{.model_root = root_,
                       .installs_model = !drafter,
                       .mode = was_full_ ? SetupMode::kFull : SetupMode::kStream,
                       .packs = false,
                       .progress = request_.progress,
                       .notice = request_.notice};
    if (drafter) setup.drafters = {*drafter};
    set_up(setup, disk_, cancellation_);
  }

  void settle(const std::string& subject, const Origin& origin, std::span<const FileFault> faults,
              std::optional<DraftModel> drafter = std::nullopt) {
    if (request_.repairs && !faults.empty()) {
      distrust_files(drafter ? drafter_folder(root_, *drafter) : root_, origin, faults, disk_);
      set_up_again(drafter);
    }
    for (const FileFault& fault : faults) {
      if (request_.repairs)
        findings_.repaired(subject, fault.cause);
      else
        findings_.problem(subject, fmt::format("{}; {}", fault.cause, kRepair));
    }
  }

  void put_back_spares() {
    for (const std::string& line : recover_lost_files(root_, {}, disk_)) findings_.repaired("files", line);
  }

  void check_small_files() {
    was_full_ = !ShardFolder(root_).may_be_partial();
    const std::optional<Origin> origin = read_origin(root_);
    if (!origin) return;
    was_full_ = std::all_of(origin->files.begin(), origin->files.end(), is_verified);
    const auto faults =
        audit_files(request_, root_, *origin, [](const OriginFile& file) { return !is_shard_name(file.name); });
    if (faults.empty()) findings_.ok("files", fmt::format("from {} at {}", origin->repository, origin->commit));
    settle("files", *origin, faults);
  }

  // Whether the model opens with everything that it was set up with, if need be from a drive's spare copy.
  bool is_complete() const try {
    const StoredModel model =
        open_stored_model(root_, {.trunk_matrices = MatrixForm::kShipped, .purpose = OpenFor::kLook});
    const Inventory& inventory = *model.inventory;
    const bool has_table = inventory.table_fault.empty() && !is_absent(root_ / kChecksumTableName);
    return !was_full_ || (!model.downloads && (inventory.is_placed || has_table || !inventory.origin));
  } catch (const Error&) {
    return false;
  }

  // Whether a placement lacks bytes that it once had, and that only a download can bring back.
  bool has_lost_weights() const try {
    const Inventory inventory = take_inventory(root_, {.compares_shards = false});
    for (size_t extent = 0; inventory.is_placed && extent < inventory.manifest.grid.size(); ++extent) {
      if (!inventory.has_copy(extent)) return true;
    }
    return false;
  } catch (const Error&) {
    return false;
  }

  void restore_what_is_missing() {
    if (is_complete()) return refill_short_drives();
    if (!ShardFolder(root_).may_be_partial() && !has_lost_weights()) return;
    if (const std::optional<Origin> origin = read_origin(root_)) {
      for (const std::string& name : mend_headers(request_, *origin, disk_, cancellation_)) {
        findings_.repaired("weights", fmt::format("the header of {} was damaged", quote_path(root_ / name)));
      }
    }
    if (is_complete()) return;
    set_up_again();
    if (is_complete()) findings_.repaired("weights", "what was missing is fetched again");
  }

  void refill_short_drives() {
    const Inventory inventory = take_inventory(root_, {.compares_shards = false});
    if (std::ranges::none_of(inventory.drives, [](const Inventory::Drive& drive) { return drive.lost_bytes > 0; }))
      return;
    place_model({.model_root = root_,
                 .drives = drives_as_placed(inventory),
                 .progress = request_.progress,
                 .notice = request_.notice},
                disk_);
    findings_.repaired("weights", "what a drive had lost is copied from its other homes");
  }

  StoredModel open_weights() {
    const Notice warn = [&](const std::string& line) { findings_.warn("weights", line); };
    StoredModel model = open_stored_model(root_, {request_.mirrors, warn, MatrixForm::kShipped, OpenFor::kAudit,
                                                  &cancellation_, request_.progress("checking the shards")});
    const Inventory& inventory = *model.inventory;
    if (!inventory.is_placed && !inventory.has_stale_placement && is_absent(root_ / kChecksumTableName)) {
      findings_.warn("weights", "there is no checksum table, so damage is noticed only in what was read before; run " +
                                    command_for("index", root_));
    }
    const size_t missing = model.downloads ? model.downloads->missing_experts().size() : 0;
    if (missing > 0 && was_full_)
      findings_.warn("weights", fmt::format("{} experts are not on disk; {}", missing, kRepair));
    findings_.ok("weights",
                 fmt::format("{} layers in {}{}", model.config.layers(), quote_path(root_),
                             missing > 0 ? fmt::format(", with {} experts to be fetched as needed", missing) : ""));
    return model;
  }

  void check_tokenizer() {
    if (is_absent(metadata_folder(root_) / "tiktoken.model")) {
      return findings_.warn("tokenizer", "there is none, so only --prompt-ids works; run millrace setup");
    }
    Tokenizer::load(metadata_folder(root_));
    findings_.ok("tokenizer", "it loads");
  }

  // Text runs without it, so a tower that was never installed is only a warning.
  void check_tower() {
    if (!has_vision_config(root_)) return;
    try {
      TowerFiles tower(root_);
      if (request_.is_deep) tower.verify(request_.progress("reading the vision tower"));
      findings_.ok("images", fmt::format("the vision tower has its {} blocks", tower.config().tower.blocks));
    } catch (const MissingTower& missing) {
      if (!request_.repairs || !read_origin(root_)) return findings_.warn("images", missing.what());
      set_up_again();
      const TowerFiles fetched(root_);
      findings_.repaired("images", cause_of(missing.what()));
    }
  }

  void check_drives(const StoredModel& model) {
    for (const DriveInfo& drive : model.map->drives()) {
      if (drive.kind > DriveKind::kLoose) continue;
      const std::string line =
          fmt::format("{} has {} free", quote(drive.name), format_bytes(disk_.free_bytes(drive.name)));
      if (drive.bypasses_cache)
        findings_.ok("drives", line);
      else
        findings_.warn("drives", line +
                                     ", and its reads go through the page cache; use a local file system with direct "
                                     "I/O, such as ext4 or XFS");
    }
  }

  void report_damage(const std::string& subject, std::span<const DamagedCopy> damage, bool is_repaired) {
    std::map<fs::path, uint64_t> bytes_by_file;
    for (const DamagedCopy& copy : damage) bytes_by_file[copy.place().path] += copy.extent.size_bytes;
    for (const auto& [path, bytes] : bytes_by_file) {
      const std::string cause = fmt::format("{} of {} failed their checksums", format_bytes(bytes), quote_path(path));
      if (is_repaired)
        findings_.repaired(subject, cause);
      else
        findings_.problem(subject, fmt::format("{}; {}", cause, kRepair));
    }
  }

  void check_weights(const StoredModel& model) {
    const ExtentGrid grid(model.catalogue);
    std::vector<bool> is_unchecked(model.catalogue.shards.size());
    if (request_.is_deep) {
      std::vector<ShardRange> ranges;
      for (const ShardSegment& segment : grid.segments()) ranges.push_back(segment.range);
      ExtentAudit audit = audit_ranges(model, ranges, request_.progress("reading the weights"));
      const bool repairs = request_.repairs && !audit.damage.empty();
      if (audit.damage.empty() && audit.checked_bytes > 0)
        findings_.ok("weights", fmt::format("{} match their checksums", format_bytes(audit.checked_bytes)));
      const bool is_repaired = repairs && findings_.attempt("weights", [&] {
        for (const std::string& line : refill(request_, model, audit.damage, disk_, cancellation_))
          findings_.problem("weights", line);
      });
      report_damage("weights", audit.damage, is_repaired);
      is_unchecked = std::move(audit.is_unchecked);
    }
    // The Hub's digest stands in for checksums that are missing, as those of the vision shards are.
    const std::optional<Origin> origin = read_origin(root_);
    if (!origin || is_deltafin_root(root_)) return;
    settle("weights", *origin, audit_files(request_, root_, *origin, [&](const OriginFile& file) {
             size_t shard = 0;
             while (shard < is_unchecked.size() && model.catalogue.shards[shard].file_name != file.name) ++shard;
             // A repair that failed has left its shard distrusted.
             const bool is_distrusted = file.state == OriginFile::State::kStarted && !is_absent(root_ / file.name);
             return is_shard_name(file.name) && (is_verified(file) || is_distrusted) &&
                    (shard == is_unchecked.size() || is_unchecked[shard] || grid.extents_of_shard(shard).size() == 0);
           }));
  }

  // For shards that have no checksums even now.
  void compare_published_digests() {
    const Inventory inventory = take_inventory(root_, {.progress = request_.progress("checking the shards")});
    if (!LearnedChecksums::is_needed(inventory)) return;
    LearnedChecksums(inventory, {}, {}).compare_digests(request_.progress("comparing with the Hub's checksums"));
  }

  void check_kept_experts(const StoredModel& model) {
    ExpertFetcher& fetcher = model.downloads->fetcher();
    const std::vector<ExpertId> ids = fetcher.kept().list();
    std::vector<std::byte> bytes(expert_layout(model.config.moe).size_bytes);
    findings_.ok("fetched experts",
                 fmt::format("{} are kept: {}", ids.size(), format_bytes(ids.size() * bytes.size())));
    const ByteProgress progress = request_.progress("reading fetched experts");
    for (size_t index = 0; request_.is_deep && index < ids.size(); ++index) {
      if (progress) progress(index * bytes.size(), ids.size() * bytes.size());
      if (fetcher.kept().read(ids[index], bytes)) continue;
      const std::string cause = quote_path(fetcher.kept().path_of(ids[index])) + " failed its checksum";
      if (request_.repairs) {
        fetcher.download(ids[index], bytes, cancellation_);
        fetcher.kept().remove(ids[index]);  // The limit may leave no room for the new one.
        fetcher.kept().keep(ids[index], bytes);
        findings_.repaired("fetched experts", cause);
      } else {
        findings_.warn("fetched experts", fmt::format("{}, so a run would fetch it again; {}", cause, kRepair));
      }
    }
  }

  static bool has_packs(const StoredModel& model, MatrixForm form) {
    const std::vector<PackSlot> slots = pack_slots(model.config, form);
    return std::any_of(model.pack_folders.begin(), model.pack_folders.end(), [&](const PackFolder& folder) {
      return std::any_of(slots.begin(), slots.end(),
                         [&](const PackSlot& slot) { return !is_absent(folder.path / slot.file_name); });
    });
  }

  // The lines that say what is wrong with them.
  std::vector<std::string> find_pack_faults(const StoredModel& shipped, MatrixForm form,
                                            std::vector<DamagedCopy>& damage) try {
    std::vector<std::string> faults;
    const StoredModel model = with_packs(
        shipped, form, [&](const std::string& line) { faults.push_back(line); }, cancellation_,
        request_.progress("checking the packs"));
    std::vector<ShardRange> ranges;
    for (size_t pack = shipped.catalogue.shards.size(); request_.is_deep && pack < model.catalogue.shards.size();
         ++pack) {
      ranges.push_back({static_cast<uint32_t>(pack), 0, model.catalogue.shards[pack].size_bytes});
    }
    damage = audit_ranges(model, ranges, request_.progress("reading the packs")).damage;
    return faults;
  } catch (const Error& error) {
    return {error.what()};
  }

  void check_packs(const StoredModel& model, MatrixForm form) {
    if (!has_packs(model, form)) {
      if (form == MatrixForm::kPacked)
        findings_.warn("packs", "the trunk is not packed, so it takes a third more memory and time; run millrace pack");
      return;
    }
    std::vector<DamagedCopy> damage;
    const std::vector<std::string> faults = find_pack_faults(model, form, damage);
    if (faults.empty() && damage.empty())
      return findings_.ok("packs", fmt::format("the {} trunk is in order", name_of(form)));
    if (request_.repairs) pack_trunk({root_, form, request_.progress, request_.notice}, disk_, cancellation_);
    report_damage("packs", damage, request_.repairs);
    for (const std::string& fault : faults) {
      if (request_.repairs)
        findings_.repaired("packs", cause_of(fault));
      else
        findings_.warn("packs", fault);
    }
  }

  void check_drafter(DraftModel drafter) {
    const fs::path folder = drafter_folder(root_, drafter);
    if (is_absent(folder)) return;
    const std::optional<Origin> origin = read_origin(folder);
    if (!origin) {
      return findings_.warn("drafters", fmt::format("{} is not verified; run millrace setup-{}", quote_path(folder),
                                                    drafter == DraftModel::kDspark ? "dspark" : "qwen"));
    }
    const auto faults = audit_files(request_, folder, *origin, [](const OriginFile&) { return true; });
    if (faults.empty()) findings_.ok("drafters", fmt::format("{} is in {}", origin->repository, quote_path(folder)));
    settle("drafters", *origin, faults, drafter);
  }

  const DoctorRequest& request_;
  const fs::path& root_;
  Findings& findings_;
  const Cancellation& cancellation_;
  DiskAccess& disk_;
  bool was_full_ = false;  // Set-up once verified every file.
};

}  // namespace

void check_installation(const DoctorRequest& request, Findings& findings, DiskAccess& disk,
                        const Cancellation& cancellation) {
  Examination(request, findings, disk, cancellation).run();
}

}  // namespace millrace
