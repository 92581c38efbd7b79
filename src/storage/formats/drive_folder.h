#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include <array>
#include "base/disk_access.h"
#include "storage/checkpoint/origin.h"
#include "storage/formats/manifest.h"

// A placement's folder on a drive. A drive's path is the folder that the user named.
namespace millrace {

inline constexpr std::string_view kLabelName = "label";
inline constexpr std::string_view kDataName = "extents";

// The small files that each drive has a spare of, so that its folder can stand in for the model's.
inline constexpr std::array<std::string_view, 5> kSpareModelFiles = {
    "config.json", "generation_config.json", "tiktoken.model", "tokenizer_config.json", kOriginName};

// Named after the placement, so that models can share a drive.
std::filesystem::path drive_folder(const std::filesystem::path& drive_path, uint64_t placement_id);

bool is_drive_folder(const std::filesystem::path& folder);

std::string encode_label(uint64_t placement_id, uint64_t drive_id);
// The id of the drive at this path. Nothing if it has no sound label of this placement.
std::optional<uint64_t> read_drive_id(const std::filesystem::path& drive_path, uint64_t placement_id);

}  // namespace millrace
