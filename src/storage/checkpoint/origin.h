#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace millrace {

inline constexpr std::string_view kOriginName = "millrace.origin";

struct OriginFile {
  enum class State : uint8_t {
    kFound,    // It was there before set-up, so it is never overwritten.
    kStarted,  // Set-up has fetched some of it, or is about to.
    kVerified  // All of it has matched the digest.
  };

  std::string name;
  uint64_t size_bytes = 0;
  std::string digest;  // As the Hub gives it.
  State state = State::kFound;
};

// Where a folder's files come from, as set-up recorded it.
struct Origin {
  std::string repository;
  std::string commit;
  std::optional<uint64_t> disk_cache_bytes;
  std::vector<OriginFile> files;

  // Null if there is none.
  const OriginFile* find(std::string_view name) const;
};

// Nothing if the folder has no record. One that is damaged or of a later version is an Error.
std::optional<Origin> read_origin(const std::filesystem::path& folder);
std::string encode_origin(const Origin& origin);

// The beginning of a file that is being downloaded. It holds the Hub's bytes and nothing else.
std::filesystem::path download_path(const std::filesystem::path& path);

}  // namespace millrace
