#include "measure/drive_topology.h"

#include <sys/stat.h>
#include <sys/types.h>
#ifdef __linux__
#include <sys/sysmacros.h>
#endif

#include <algorithm>
#include <fstream>
#include <iterator>
#include <numeric>
#include <sstream>

#include "base/error.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxStackedDevices = 16;

// What sysfs does not tell is simply unknown, so these four give an empty result in place of an error.
fs::path resolved(const fs::path& path) {
  std::error_code error;
  return fs::canonical(path, error);
}

bool is_present(const fs::path& path) { return !resolved(path).empty(); }

std::string first_line(const fs::path& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != end(entry); entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::sort(entries.begin(), entries.end());
  return entries;
}

bool lies_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

// The mount table writes a space as \040.
std::string without_octal_escapes(std::string_view field) {
  std::string text;
  for (size_t at = 0; at < field.size(); ++at) {
    if (field[at] == '\\' && at + 3 < field.size()) {
      text += static_cast<char>((field[at + 1] - '0') * 64 + (field[at + 2] - '0') * 8 + (field[at + 3] - '0'));
      at += 3;
    } else {
      text += field[at];
    }
  }
  return text;
}

struct Mount {
  std::string type;
  std::string source;
};

// By path, since a Btrfs subvolume's device number is in no line of the table. A later mount hides an earlier one.
Mount mount_of(const fs::path& folder, std::string_view mount_table) {
  Mount nearest;
  size_t nearest_length = 0;
  std::istringstream lines{std::string(mount_table)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string point;
    Mount mount;
    fields >> skipped >> skipped >> skipped >> skipped >> point;
    while (fields >> skipped && skipped != "-") continue;
    point = without_octal_escapes(point);
    if (fields >> mount.type >> mount.source && point.size() >= nearest_length && lies_within(folder, point)) {
      nearest = {mount.type, without_octal_escapes(mount.source)};
      nearest_length = point.size();
    }
  }
  return nearest;
}

fs::path hardware_of(const fs::path& disk) {
  fs::path device = resolved(disk / "device");
  if (device.empty()) return disk;
  // With NVMe multipath, a disk hangs from a virtual subsystem that links to its controllers.
  if (device.filename().string().starts_with("nvme-subsys")) {
    for (const fs::path& entry : entries_of(device)) {
      fs::path target = resolved(entry);
      if (target.parent_path().filename() == "nvme") return target;
    }
  }
  return device;
}

// From a block device's folder down through partitions, device-mapper and RAID.
void add_disks(const fs::path& link, std::vector<Disk>& disks, int depth = 0) {
  fs::path device = resolved(link);
  if (device.empty() || depth == kMaxStackedDevices) return;
  if (is_present(device / "partition")) device = device.parent_path();
  const std::vector<fs::path> members = entries_of(device / "slaves");
  for (const fs::path& member : members) add_disks(member, disks, depth + 1);
  const std::string name = device.filename();
  if (members.empty() && std::ranges::none_of(disks, [&](const Disk& disk) { return disk.name == name; })) {
    disks.push_back({name, hardware_of(device)});
  }
}

// For file systems that have a device number of their own.
void add_disks_of_source(const Mount& mount, const fs::path& sysfs, std::vector<Disk>& disks) {
  if (mount.type == "zfs") {
    const std::string pool = mount.source.substr(0, mount.source.find('/'));
    disks.push_back({pool, "zfs/" + pool});
  }
  if (!mount.source.starts_with("/dev/")) return;
  const fs::path node = resolved(mount.source);
  const fs::path name = (node.empty() ? fs::path(mount.source) : node).filename();
  add_disks(sysfs / "class/block" / name, disks);
  for (const fs::path& volume : entries_of(sysfs / "fs/btrfs")) {
    if (!is_present(volume / "devices" / name)) continue;
    for (const fs::path& member : entries_of(volume / "devices")) add_disks(member, disks);
  }
}

std::string what_is_shared(const DriveLocation& one, const DriveLocation& other) {
  if (one.device_number == other.device_number) return "the file system";
  for (const Disk& disk : one.disks) {
    for (const Disk& candidate : other.disks) {
      if (disk.hardware == candidate.hardware) return "the disk " + candidate.name;
    }
  }
  return "";
}

// Empty for a node that is neither a USB nor a PCI device.
std::string describe_parent(const fs::path& node) {
  const std::string name = node.filename();
  if (is_present(node / "busnum")) {
    const bool is_hub = first_line(node / "bDeviceClass") == "09";
    return fmt::format("USB {} {} ({} Mb/s)", is_hub ? "hub" : "device", name, first_line(node / "speed"));
  }
  const std::string pci_class = first_line(node / "class");
  if (!pci_class.starts_with("0x")) return "";
  const char* kind = "PCIe device";
  if (pci_class.starts_with("0x0604")) {
    // The kernel calls all that lies behind an external port removable.
    kind = first_line(node / "removable") == "removable" ? "Thunderbolt or USB4 bridge" : "PCIe bridge";
  }
  if (pci_class.starts_with("0x0c03")) kind = "USB controller";
  if (pci_class.starts_with("0x01")) kind = "storage controller";
  const std::string width = first_line(node / "current_link_width");
  if (width.empty()) return fmt::format("{} {}", kind, name);
  return fmt::format("{} {} ({} x{})", kind, name, first_line(node / "current_link_speed"), width);
}

}  // namespace

DriveLocation locate_drive(const fs::path& folder) {
  struct stat status {};
  if (::stat(folder.c_str(), &status) != 0) {
    const int code = errno;
    fail("cannot inspect {}: {}; check the path", quote_path(folder), describe_errno(code));
  }
  std::ostringstream mount_table;
  mount_table << std::ifstream("/proc/self/mountinfo").rdbuf();
  return locate_drive(resolved(folder), fmt::format("{}:{}", major(status.st_dev), minor(status.st_dev)),
                      mount_table.str(), "/sys");
}

DriveLocation locate_drive(const fs::path& folder, const std::string& device_number, std::string_view mount_table,
                           const fs::path& sysfs) {
  const Mount mount = mount_of(folder, mount_table);
  DriveLocation location{device_number, mount.type, {}};
  add_disks(sysfs / "dev/block" / device_number, location.disks);
  if (location.disks.empty()) add_disks_of_source(mount, sysfs, location.disks);
  return location;
}

std::vector<std::optional<SameDevice>> find_same_devices(std::span<const DriveLocation> locations) {
  std::vector<size_t> order(locations.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return locations[index].disks.size(); });
  std::vector<std::optional<SameDevice>> same(locations.size());
  std::vector<size_t> distinct;
  for (const size_t index : order) {
    for (const size_t other : distinct) {
      const std::string shared = what_is_shared(locations[index], locations[other]);
      if (!shared.empty() && !same[index]) same[index] = SameDevice{other, shared};
    }
    if (!same[index]) distinct.push_back(index);
  }
  return same;
}

std::string shared_parent(std::span<const DriveLocation> locations) {
  fs::path node;
  for (const DriveLocation& location : locations) {
    if (location.disks.empty()) return "";
    for (const Disk& disk : location.disks) {
      if (disk.hardware.is_relative()) return "";
      if (node.empty()) node = disk.hardware;
      while (!lies_within(disk.hardware, node)) node = node.parent_path();
    }
  }
  for (; node.has_relative_path(); node = node.parent_path()) {
    if (std::string description = describe_parent(node); !description.empty()) return description;
  }
  return "";
}

}  // namespace millrace
