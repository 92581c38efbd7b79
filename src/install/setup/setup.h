#pragma once

#include "install/setup/model_setup.h"
#include "storage/checkpoint/model_folder.h"

// The set-up commands. After a kill or a failure at any moment, the same call goes on from the last byte written.
namespace millrace {

inline constexpr size_t kMaxDownloadWorkers = 16;

struct SetupPlan {
  struct Part {
    std::string repository;
    std::string commit;
    std::filesystem::path folder;
    uint64_t fetch_bytes = 0;
  };
  struct Space {
    std::vector<std::filesystem::path> folders;
    uint64_t needed_bytes = 0;
    uint64_t free_bytes = 0;
  };

  std::optional<SetupMode> mode;  // Unless only drafters are set up.
  std::vector<Part> parts;
  std::vector<Space> spaces;
};

struct SetupRequest {
  enum class Action : uint8_t { kInstall, kDryRun, kCheck };

  std::filesystem::path model_root;
  std::optional<ModelFamily> family;  // By default the folder's, or else K3.
  Action action = Action::kInstall;
  bool installs_model = true;
  std::vector<DraftModel> drafters;
  // These two are the model's, or else the drafters'.
  std::optional<std::string> repository;
  std::optional<std::string> revision;
  std::optional<SetupMode> mode;  // By default, full if there is room.
  std::vector<DriveRequest> drives;
  std::vector<std::filesystem::path> replaced_drives;  // As in PlaceRequest.
  std::optional<uint64_t> disk_cache_bytes;
  bool packs = true;
  size_t workers = 8;

  std::function<double(const std::filesystem::path& folder)> measure_rate;
  std::function<void(const SetupPlan&)> on_plan;  // Before anything is downloaded. May be empty.
  StageProgress progress = no_progress;
  Notice notice = [](const std::string&) {};
};

// Returns what a check has found wrong.
std::vector<std::string> set_up(const SetupRequest& request, DiskAccess& disk,
                                const Cancellation& cancellation = Cancellation::never());

}  // namespace millrace
