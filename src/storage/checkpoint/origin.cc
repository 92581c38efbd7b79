#include "storage/checkpoint/origin.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/record.h"
#include "base/units.h"
#include "storage/checkpoint/json_numbers.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

constexpr uint64_t kVersion = 1;
constexpr uint64_t kMaxOriginBytes = 64 * kMiB;
constexpr const char* kVersionKey = "millrace_origin_version";
constexpr std::array<std::string_view, 3> kStateNames = {"found", "started", "verified"};

[[noreturn]] void fail_damaged(const std::filesystem::path& path) {
  throw DamagedRecord(fmt::format(
      "{} is damaged; delete it and run millrace setup again, which keeps what is downloaded", quote_path(path)));
}

OriginFile parse_file(const nlohmann::json& entry, const std::filesystem::path& path) {
  const auto state = std::find(kStateNames.begin(), kStateNames.end(), entry.at("state").get<std::string>());
  OriginFile file{entry.at("name"), whole_number_in(entry.at("size")), entry.at("digest"),
                  static_cast<OriginFile::State>(state - kStateNames.begin())};
  if (state == kStateNames.end() || !is_plain_name(file.name)) fail_damaged(path);
  return file;
}

}  // namespace

const OriginFile* Origin::find(std::string_view name) const {
  const auto found = std::find_if(files.begin(), files.end(), [&](const auto& file) { return file.name == name; });
  return found == files.end() ? nullptr : &*found;
}

std::optional<Origin> read_origin(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kOriginName;
  if (is_absent(path)) return std::nullopt;
  try {
    const auto json = nlohmann::json::parse(read_text_file(path, kMaxOriginBytes));
    if (const uint64_t version = whole_number_in(json.at(kVersionKey)); version != kVersion) {
      fail("{} has format version {}, and this Millrace reads only version {}; upgrade Millrace", quote_path(path),
           version, kVersion);
    }
    Origin origin{json.at("repository"), json.at("commit")};
    if (json.contains("disk_cache_bytes")) origin.disk_cache_bytes = whole_number_in(json.at("disk_cache_bytes"));
    for (const auto& entry : json.at("files")) origin.files.push_back(parse_file(entry, path));
    return origin;
  } catch (const nlohmann::json::exception&) {
    fail_damaged(path);
  }
}

std::string encode_origin(const Origin& origin) {
  nlohmann::ordered_json json = {{kVersionKey, kVersion}, {"repository", origin.repository}, {"commit", origin.commit}};
  if (origin.disk_cache_bytes) json["disk_cache_bytes"] = *origin.disk_cache_bytes;
  json["files"] = nlohmann::ordered_json::array();
  for (const OriginFile& file : origin.files) {
    json["files"].push_back({{"name", file.name},
                             {"size", file.size_bytes},
                             {"digest", file.digest},
                             {"state", kStateNames.at(static_cast<size_t>(file.state))}});
  }
  return json.dump(1) + "\n";
}

std::filesystem::path download_path(const std::filesystem::path& path) { return path.native() + ".download"; }

}  // namespace millrace
