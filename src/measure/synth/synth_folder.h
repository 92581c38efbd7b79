#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <map>
#include "base/disk_access.h"

namespace millrace {

// The folder that a synthetic checkpoint goes into. Files are written under temporary names and get their own in
// commit(). A record of their sizes and times tells them from a real checkpoint that was later copied over them.
class SynthFolder {
 public:
  // Creates and locks the folder, and checks that it holds nothing but earlier output.
  explicit SynthFolder(std::filesystem::path path, DiskAccess& disk = system_disk());

  // Removes the earlier output, unless even that would leave less than `needed_bytes` free.
  void make_room(uint64_t needed_bytes);

  // The caller syncs the file.
  const PendingFile& create(const std::string& name);
  void write(const std::string& name, std::string_view content);

  void commit();

 private:
  class Lock {
   public:
    explicit Lock(const std::filesystem::path& folder);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    int descriptor_;
  };

  DiskAccess& disk_;
  std::filesystem::path path_;
  Lock lock_;
  std::vector<std::string> earlier_;
  std::map<std::string, PendingFile> created_;
};

}  // namespace millrace
