#include "install/setup/folder_setup.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "install/setup/file_targets.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;
using State = OriginFile::State;

// Someone waits for the listing, but a download runs unattended and should outlast a router's restart.
constexpr size_t kListingRetries = 3;
constexpr size_t kDownloadRetries = 60;

// Nothing else is fetched, so no name from the Hub can reach another folder or one of Millrace's own files.
bool is_wanted(std::string_view name) {
  constexpr std::array<std::string_view, 10> kNames = {"LICENSE",
                                                       "config.json",
                                                       "generation_config.json",
                                                       "merges.txt",
                                                       "model.safetensors.index.json",
                                                       "preprocessor_config.json",
                                                       "tiktoken.model",
                                                       "tokenizer.json",
                                                       "tokenizer_config.json",
                                                       "vocab.json"};
  return is_shard_name(name) || std::find(kNames.begin(), kNames.end(), name) != kNames.end();
}

// Another revision may take over a folder as long as its weights are the same.
void take_over(Origin& origin, const Origin& earlier, const fs::path& folder) {
  origin.disk_cache_bytes = earlier.disk_cache_bytes;
  for (const OriginFile& old : earlier.files) {
    const OriginFile* same = origin.find(old.name);
    if (is_shard_name(old.name) && old.state != State::kFound && (same == nullptr || same->digest != old.digest)) {
      fail("{} holds other weights, from {} at {}; choose another --model-root", quote_path(folder),
           quote(earlier.repository), quote(earlier.commit));
    }
  }
  for (OriginFile& file : origin.files) {
    const OriginFile* old = earlier.find(file.name);
    if (old != nullptr) file.state = old->digest == file.digest ? old->state : std::min(old->state, State::kStarted);
  }
}

Origin find_origin(const fs::path& folder, const RepositoryChoice& choice, Background& background) {
  std::optional<Origin> earlier = read_origin(folder);
  Origin origin{choice.name.value_or(earlier ? earlier->repository : std::string(choice.default_name))};
  if (earlier && earlier->repository == origin.repository &&
      choice.revision.value_or(earlier->commit) == earlier->commit) {
    return std::move(*earlier);
  }
  const std::string_view usual_revision = origin.repository == choice.default_name ? choice.pinned_commit : "main";
  Repository repository(origin.repository, choice.revision.value_or(std::string(usual_revision)),
                        {background.notice(), kListingRetries});
  Listing listing;
  background.for_each(1, [&](size_t, const Cancellation& cancellation) { listing = repository.list(cancellation); });
  origin.commit = listing.commit;
  for (const RemoteFile& file : listing.files) {
    if (is_wanted(file.path) && origin.find(file.path) == nullptr)
      origin.files.push_back({file.path, file.size_bytes, file.digest});
  }
  std::sort(origin.files.begin(), origin.files.end(), [](const OriginFile& a, const OriginFile& b) {
    return std::pair(is_shard_name(a.name), a.name) < std::pair(is_shard_name(b.name), b.name);
  });
  if (origin.find("config.json") == nullptr || !is_shard_name(origin.files.back().name)) {
    fail("{} has no config.json or no safetensors weights; check --repo and --revision", quote(origin.repository));
  }
  if (earlier) take_over(origin, *earlier, folder);
  return origin;
}

}  // namespace

FolderSetup::FolderSetup(fs::path folder, const RepositoryChoice& choice, const SetupContext& context)
    : folder_(std::move(folder)),
      context_(context),
      origin_(find_origin(folder_, choice, context.background)),
      repository_(origin_.repository, origin_.commit, {context.background.notice(), kDownloadRetries}) {}

Transfer FolderSetup::file_transfer(const OriginFile& file, const fs::path& parent) const {
  const bool may_overwrite = file.state != State::kFound;
  return {.file = remote_file(file),
          .end = file.size_bytes,
          .target = std::make_unique<FileTarget>(parent / file.name, file.size_bytes, may_overwrite, context_.disk,
                                                 context_.background.notice()),
          .may_overwrite = may_overwrite};
}

Transfer FolderSetup::make_transfer(const OriginFile& file) { return file_transfer(file, folder_); }

OriginFile& FolderSetup::entry_of(const Transfer& transfer) {
  return origin_.files[static_cast<size_t>(origin_.find(transfer.file.path) - origin_.files.data())];
}

bool FolderSetup::must_be_scanned(const Transfer& transfer) const {
  return transfer.is_whole() &&
         (origin_.find(transfer.file.path)->state != State::kVerified || transfer.target->is_unfinished());
}

void FolderSetup::record(const Transfer& transfer, const Scan& scan) {
  if (!scan.is_whole()) return;
  entry_of(transfer).state = State::kVerified;
  save_origin();
}

void FolderSetup::save_origin() const { context_.disk.replace(folder_ / kOriginName, encode_origin(origin_)); }

std::vector<Transfer> FolderSetup::open_transfers() {
  std::vector<Transfer> transfers;
  for (const OriginFile& file : origin_.files) {
    Transfer transfer = make_transfer(file);
    if (transfer.sizes().write_bytes > 0 || must_be_scanned(transfer)) transfers.push_back(std::move(transfer));
  }
  return transfers;
}

SpaceNeed FolderSetup::need() {
  SpaceNeed need;
  uint64_t freed_bytes = 0;
  uint64_t largest_bytes = 0;
  for (const Transfer& transfer : open_transfers()) {
    const TransferSizes sizes = transfer.sizes();
    need.fetch_bytes += sizes.fetch_bytes;
    if (goes_to_drives(transfer)) {
      need.placed_bytes += sizes.write_bytes - std::min(sizes.write_bytes, transfer.target->reserved_bytes());
    } else {
      need.folder_bytes += sizes.write_bytes - sizes.freed_bytes;
      freed_bytes += sizes.freed_bytes;
      largest_bytes = std::max(largest_bytes, sizes.freed_bytes);
    }
  }
  // Space that a download frees becomes free only once that file is verified.
  need.folder_bytes += std::min(freed_bytes, context_.background.workers() * largest_bytes);
  return need;
}

void FolderSetup::run(std::vector<Transfer> transfers) {
  uint64_t fetch_bytes = 0;
  uint64_t reread_bytes = 0;
  for (Transfer& transfer : transfers) {
    const uint64_t bytes = transfer.sizes().fetch_bytes;
    fetch_bytes += bytes;
    reread_bytes += transfer.end - bytes;
    // What was there before is not set-up's own, even if it is only a part.
    if (bytes == 0 || transfer.was_placed || transfer.sizes().write_bytes < transfer.end) continue;
    entry_of(transfer).state = State::kStarted;
    transfer.may_overwrite = true;
  }
  context_.disk.create_folder(folder_);
  save_origin();

  TransferCounts counts;
  std::mutex recording;
  const auto transfer_one = [&](size_t index, const Cancellation& cancellation) {
    Transfer transfer = std::move(transfers[index]);
    const Scan scan = transfer.run(repository_, counts, context_.background.notice(), cancellation);
    const std::lock_guard lock(recording);
    record(transfer, scan);
  };
  const ByteProgress show_download = context_.progress("downloading");
  const ByteProgress show_reading = context_.progress("verifying what is on disk");
  const auto show_progress = [&] {
    const uint64_t fetched = counts.fetched_bytes;
    const uint64_t reread = counts.reread_bytes;
    if (show_download && (fetched == 0 || fetched != fetch_bytes))
      show_download(fetched, std::max(fetched, fetch_bytes));
    if (show_reading && reread < reread_bytes && (fetched == 0 || fetched == fetch_bytes))
      show_reading(reread, reread_bytes);
  };
  context_.background.for_each(transfers.size(), transfer_one, show_progress);
}

void FolderSetup::download() { run(open_transfers()); }

std::vector<std::string> FolderSetup::check() {
  std::vector<std::string> faults(origin_.files.size());
  std::vector<Transfer> transfers;
  uint64_t total_bytes = 0;
  for (const OriginFile& file : origin_.files) {
    transfers.push_back(make_transfer(file));
    total_bytes += transfers.back().is_whole() && transfers.back().sizes().write_bytes == 0 ? file.size_bytes : 0;
  }
  TransferCounts counts;
  const auto check_one = [&](size_t index, const Cancellation& cancellation) {
    Transfer& transfer = transfers[index];
    const std::string name = quote_path(folder_ / transfer.file.path);
    if (const uint64_t missing_bytes = transfer.sizes().write_bytes; missing_bytes > 0) {
      faults[index] = fmt::format("{} lacks {}; run setup to fetch that", name, format_bytes(missing_bytes));
    } else if (transfer.is_whole() && !transfer.passes_digest(repository_, counts, cancellation)) {
      faults[index] = fmt::format("{} fails the Hub's checksum; run doctor --repair, or delete it and run setup", name);
    }
  };
  const ByteProgress progress = context_.progress("verifying");
  context_.background.for_each(transfers.size(), check_one, [&] {
    if (progress) progress(counts.reread_bytes, total_bytes);
  });
  std::erase(faults, "");
  return faults;
}

}  // namespace millrace
