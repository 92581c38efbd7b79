// Installing the files of one repository in one folder, several at a time.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "base/progress.h"
#include "base/threads.h"
#include "install/placement/place.h"
#include "install/setup/transfer.h"
#include "storage/checkpoint/origin.h"

namespace millrace {

struct RepositoryChoice {
  std::string_view default_name;
  std::string_view pinned_commit;  // Of the default.
  // As asked for. With neither, a folder keeps what it was set up from.
  std::optional<std::string> name;
  std::optional<std::string> revision;
};

struct SetupContext {
  Background& background;
  DiskAccess& disk;
  StageProgress progress;
  Notice notice;
};

struct SpaceNeed {
  uint64_t fetch_bytes = 0;
  uint64_t folder_bytes = 0;
  uint64_t placed_bytes = 0;  // On a placement's drives.
};

// Installs the files that Millrace can use of one repository in one folder. Only download() writes.
class FolderSetup {
 public:
  // Asks the Hub for its files, unless the folder's record has them.
  FolderSetup(std::filesystem::path folder, const RepositoryChoice& choice, const SetupContext& context);
  virtual ~FolderSetup() = default;

  const std::filesystem::path& folder() const { return folder_; }
  const Origin& origin() const { return origin_; }

  SpaceNeed need();
  virtual void download();
  // Reads every whole file, and returns a line for each that is missing, unfinished or wrong.
  std::vector<std::string> check();

 protected:
  virtual Transfer make_transfer(const OriginFile& file);
  virtual bool goes_to_drives(const Transfer& /*transfer*/) const { return false; }
  // Whether a file that lacks nothing must be read all the same.
  virtual bool must_be_scanned(const Transfer& transfer) const;
  // One thread at a time calls it, once the target has finished.
  virtual void record(const Transfer& transfer, const Scan& scan);

  Transfer file_transfer(const OriginFile& file, const std::filesystem::path& parent) const;
  // Those with anything to do.
  std::vector<Transfer> open_transfers();
  void run(std::vector<Transfer> transfers);
  void save_origin() const;

  std::filesystem::path folder_;
  SetupContext context_;
  Origin origin_;
  Repository repository_;

 private:
  OriginFile& entry_of(const Transfer& transfer);
};

inline RemoteFile remote_file(const OriginFile& file) { return {file.name, file.size_bytes, file.digest}; }

}  // namespace millrace
