#pragma once

#include "app/cli/command_line.h"
#include "install/placement/place.h"

namespace millrace {

// --drive PATH[=RATE] and --replace-drive PATH, which may be repeated.
void declare_drives(Options& options, std::vector<DriveRequest>& drives, std::vector<std::filesystem::path>& replaced);

// For a drive that was given no rate.
double measure_new_drive(const std::filesystem::path& folder);

}  // namespace millrace
