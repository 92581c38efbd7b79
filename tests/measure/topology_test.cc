#include "measure/drive_topology.h"
#include "support/files.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// A sysfs tree, laid out as Linux does.
class Topology : public ::testing::Test {
 protected:
  fs::path node(const fs::path& path,
                std::initializer_list<std::pair<const char*, const char*>> attributes = {}) const {
    fs::path folder = sysfs_ / "devices" / path;
    fs::create_directories(folder);
    for (const auto& [name, value] : attributes) write_bytes(folder / name, std::string(value) + "\n");
    return folder;
  }

  static void link(const fs::path& from, const fs::path& to) {
    fs::create_directories(from.parent_path());
    fs::create_directory_symlink(to, from);
  }

  // A block device's name also serves as its number.
  fs::path block(const fs::path& path) const {
    fs::path folder = node(path);
    link(sysfs_ / "dev/block" / path.filename(), folder);
    link(sysfs_ / "class/block" / path.filename(), folder);
    return folder;
  }

  fs::path disk(const fs::path& hardware, const std::string& name) const {
    fs::path folder = block(hardware / "block" / name);
    link(folder / "device", node(hardware));
    return folder;
  }

  fs::path partition(const fs::path& disk, const std::string& name) const {
    node(disk / name, {{"partition", "1"}});
    return block(disk / name);
  }

  fs::path stacked(const std::string& name, const std::vector<fs::path>& members) const {
    fs::path folder = block(fs::path("virtual/block") / name);
    for (const fs::path& member : members) link(folder / "slaves" / member.filename(), member);
    return folder;
  }

  std::vector<DriveLocation> locate(const Names& numbers) const {
    std::vector<DriveLocation> locations;
    for (const std::string& number : numbers) locations.push_back(locate_drive("/", number, "", sysfs_.path()));
    return locations;
  }

  Names repeats(const Names& numbers) const {
    Names found;
    for (const auto& same : find_same_devices(locate(numbers))) {
      found.push_back(same ? numbers[same->other] + ": " + same->shared : "");
    }
    return found;
  }

  Names disks_at(const fs::path& folder, std::string_view mount_table) const {
    Names names;
    for (const Disk& found : locate_drive(folder, "0:40", mount_table, sysfs_.path()).disks)
      names.push_back(found.name);
    return names;
  }

  TemporaryFolder sysfs_;
};

TEST_F(Topology, WithoutSysfsOnlyFileSystemsAreCompared) {
  EXPECT_THAT(repeats({"8:1", "8:2", "8:1"}), ElementsAre("", "", "8:1: the file system"));
  EXPECT_EQ(shared_parent(locate({"8:1", "8:2"})), "");
}

TEST_F(Topology, PartitionsAndNamespacesAreOneDisk) {
  const fs::path sda = disk("pci0/ata1", "sda");
  partition(sda, "sda1");
  partition(sda, "sda2");
  disk("pci0/nvme0", "nvme0n1");
  disk("pci0/nvme0", "nvme0n2");
  EXPECT_THAT(repeats({"sda1", "nvme0n1", "sda2", "nvme0n2"}),
              ElementsAre("", "", "sda1: the disk sda", "nvme0n1: the disk nvme0n1"));
}

TEST_F(Topology, AnEncryptedArrayStandsForItsMembers) {
  const fs::path sda = disk("pci0/ata1", "sda");
  partition(sda, "sda2");
  stacked("dm-0", {stacked("md0", {partition(sda, "sda1"), disk("pci0/ata2", "sdb")})});
  disk("pci0/ata3", "sdc");
  EXPECT_THAT(repeats({"sda2", "dm-0", "sdb", "sdc"}), ElementsAre("dm-0: the disk sda", "", "dm-0: the disk sdb", ""));
}

TEST_F(Topology, TheMountTableLeadsToTheDisksOfBtrfsAndZfs) {
  for (const char* name : {"one", "two"}) {
    link(sysfs_ / "fs/btrfs/uuid/devices" / name, disk(fs::path("pci0") / name, name));
  }
  disk("pci0/three", "three");
  const std::string table =
      "1 0 0:20 / / rw shared:1 - btrfs /dev/three rw\n"
      "2 1 0:21 / /my\\040pool rw - tmpfs tmpfs rw\n"
      "3 2 0:22 / /my\\040pool rw shared:2 master:1 - btrfs /dev/two rw\n"
      "4 1 0:23 / /tank rw - zfs tank/models rw\n";
  EXPECT_THAT(disks_at("/my pool/k3", table), ElementsAre("two", "one"));
  EXPECT_THAT(disks_at("/my pool2", table), ElementsAre("three"));
  EXPECT_THAT(disks_at("/tank", table), ElementsAre("tank"));
}

TEST_F(Topology, NamesTheNearestUsbParent) {
  const fs::path controller = node("pci0/0000:00:14.0", {{"class", "0x0c0330"}});
  const fs::path hub = node(controller / "usb2/2-1", {{"busnum", "2"}, {"bDeviceClass", "09"}, {"speed", "5000"}});
  disk(hub / "2-1.1/host0", "sda");
  disk(hub / "2-1.2/host1", "sdb");
  disk(controller / "usb4/4-1/host2", "sdc");
  disk("pci0/0000:00:17.0/ata1", "sdd");
  EXPECT_EQ(shared_parent(locate({"sda", "sdb"})), "USB hub 2-1 (5000 Mb/s)");
  EXPECT_EQ(shared_parent(locate({"sda", "sdb", "sdc"})), "USB controller 0000:00:14.0");
  EXPECT_EQ(shared_parent(locate({"sda", "sdd"})), "");
  EXPECT_EQ(shared_parent(locate({"sda", "sdb", "unknown"})), "");
}

TEST_F(Topology, NamesABridgeAlsoThroughNvmeMultipath) {
  const fs::path bridge =
      node("pci0/0000:03:00.0",
           {{"class", "0x060400"}, {"current_link_speed", "8.0 GT/s PCIe"}, {"current_link_width", "4"}});
  disk(bridge / "0000:04:00.0/nvme/nvme0", "nvme0n1");
  const fs::path subsystem = node("virtual/nvme-subsystem/nvme-subsys1");
  disk(subsystem, "nvme1n1");
  link(subsystem / "nvme1", node(bridge / "0000:04:01.0/nvme/nvme1"));
  EXPECT_EQ(shared_parent(locate({"nvme0n1", "nvme1n1"})), "PCIe bridge 0000:03:00.0 (8.0 GT/s PCIe x4)");
  node(bridge, {{"removable", "removable"}});
  EXPECT_THAT(shared_parent(locate({"nvme0n1", "nvme1n1"})), HasSubstr("Thunderbolt or USB4 bridge"));
}

}  // namespace
}  // namespace millrace
