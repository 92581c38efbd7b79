#pragma once

#include <span>

#include "install/setup/folder_setup.h"
#include "storage/formats/usage_counts.h"
#include "storage/reading/downloading_map.h"

// Fetching a partial installation's likeliest experts before they are needed.
namespace millrace {

struct RankedExpert {
  ExpertId id;
  uint64_t uses = 0;
};

// Adds the routes of a file that --router-trace wrote.
void count_trace(const std::filesystem::path& path, UsageCounts& counts);

// The missing experts that were used at all, the most used first.
std::vector<RankedExpert> rank_missing_experts(const DownloadingMap& map, const UsageCounts& counts);

void fetch_experts(const StoredModel& model, std::span<const RankedExpert> experts, Background& background,
                   const ByteProgress& progress);

}  // namespace millrace
