#include "storage/reading/stored_model.h"

#include <algorithm>

#include "base/error.h"
#include "storage/inventory/recovery.h"
#include "storage/reading/downloading_map.h"
#include "storage/reading/packed_model.h"
#include "storage/reading/stored_map.h"

namespace millrace {
namespace {

// A drive's spare is a better remedy than whatever the lost file's reader would name.
Inventory take_inventory_or_name_spares(const std::filesystem::path& root, const InventoryOptions& options) try {
  return take_inventory(root, options);
} catch (const Error&) {
  check_no_file_is_lost(root);
  throw;
}

void tell_of_inventory(const Inventory& inventory, const Notice& notice) {
  const std::filesystem::path& root = inventory.root;
  if (inventory.has_stale_placement) {
    notice(fmt::format("{} is stale and not used: the shards now hold other weights; {}",
                       quote_path(root / kManifestName), inventory.stale_remedy()));
  }
  if (!inventory.table_fault.empty()) {
    notice(fmt::format("{}, so it is not used; run {}", inventory.table_fault, command_for("index", root)));
  }
  if (inventory.is_placed && !inventory.manifest.settled) {
    notice(fmt::format(
        "the placement of {} is unfinished; run millrace place again, or the pack or setup that was stopped",
        quote_path(root)));
  }
  for (const std::string& line : inventory.damaged_shards) notice(line);
  for (const Inventory::Source& source : inventory.sources) {
    if (!source.fault.empty()) notice("not used: " + source.fault);
  }
  for (size_t drive = 0; drive < inventory.drives.size(); ++drive) {
    const std::string loss = inventory.describe_loss(drive);
    if (loss.empty()) continue;
    notice(fmt::format("{}, so its weights are read from their other homes; {}", loss,
                       inventory.drives[drive].is_present() ? "run millrace place again"
                                                            : "connect it, or run millrace place without it"));
  }
}

}  // namespace

StoredModel open_stored_model(const std::filesystem::path& model_root, const OpenOptions& options) {
  // Held back, so that a model that fails to open gives its error alone.
  std::vector<std::string> lines;
  const Notice keep = [&](const std::string& line) { lines.push_back(line); };
  const ByteProgress progress = [&](uint64_t done_bytes, uint64_t total_bytes) {
    options.cancellation->throw_if_requested();
    if (options.progress) options.progress(done_bytes, total_bytes);
  };

  auto lock = std::make_unique<ReaderLock>(model_root);
  Inventory inventory = take_inventory_or_name_spares(
      model_root, {.compares_shards = options.purpose != OpenFor::kLook, .progress = progress});
  tell_of_inventory(inventory, keep);
  std::vector<Mirror> mirrors;
  for (const std::filesystem::path& folder : options.mirrors) {
    mirrors.push_back(open_mirror(inventory, folder, keep, progress));
  }
  if (options.purpose == OpenFor::kAudit && LearnedChecksums::is_needed(inventory)) {
    LearnedChecksums(inventory, keep, progress).add_to(inventory.manifest.checksums);
  }
  const auto map = std::make_shared<StoredMap>(std::move(lock), std::move(inventory), mirrors);
  StoredModel model{map->inventory().config, map->inventory().manifest.catalogue, map, map->pack_folders()};
  model.inventory = {map, &map->inventory()};
  const bool lacks_experts = map->check_every_weight_has_a_home();
  if (LearnedChecksums* learned = options.purpose == OpenFor::kLook ? nullptr : map->learn_checksums(keep, progress)) {
    if (options.purpose == OpenFor::kRun) learned->start();
    if (options.purpose == OpenFor::kDerive) learned->compare_digests(progress);
  }
  if (lacks_experts) {
    model.map = model.downloads = std::make_shared<DownloadingMap>(model_root, model.catalogue, map, options.downloads);
    // To an audit, that is as it should be.
    if (const size_t missing = model.downloads->missing_experts().size();
        missing > 0 && options.purpose != OpenFor::kAudit) {
      keep(fmt::format("{} experts are not on disk; each is fetched from {} when it is first needed", missing,
                       model.downloads->fetcher().repository_name()));
    }
  }
  if (options.trunk_matrices != MatrixForm::kShipped) {
    model = with_packs(std::move(model), options.trunk_matrices, keep, *options.cancellation, options.progress);
  }
  if (options.notice) std::ranges::for_each(lines, options.notice);
  return model;
}

}  // namespace millrace
