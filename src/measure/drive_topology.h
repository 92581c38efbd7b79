#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Which hardware lies under a folder. Without Linux's sysfs, only its file system is known.
namespace millrace {

struct Disk {
  std::string name;  // "nvme0n1"
  // Its place in the tree of devices, which all its partitions and namespaces share.
  std::filesystem::path hardware;
};

struct DriveLocation {
  std::string device_number;  // Of the file system: "259:2".
  std::string file_system;    // "ext4", or empty.
  std::vector<Disk> disks;    // Several under RAID or LVM; none if unknown.
};

DriveLocation locate_drive(const std::filesystem::path& folder);

// The same from given facts: a canonical path, its device number, the text of /proc/self/mountinfo and a sysfs tree.
DriveLocation locate_drive(const std::filesystem::path& folder, const std::string& device_number,
                           std::string_view mount_table, const std::filesystem::path& sysfs);

struct SameDevice {
  size_t other = 0;    // The location that stands for both.
  std::string shared;  // "the file system" or "the disk sda".
};

// For each location, whether it adds no speed of its own. The one with more disks stands for the rest, else the
// earlier.
std::vector<std::optional<SameDevice>> find_same_devices(std::span<const DriveLocation> locations);

// The nearest hub, controller or bridge above all their disks: "USB hub 2-1 (5000 Mb/s)". Empty if there is none.
std::string shared_parent(std::span<const DriveLocation> locations);

}  // namespace millrace
