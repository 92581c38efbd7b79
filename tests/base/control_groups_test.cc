#include "base/system.h"

#include "base/file.h"
#include "support/files.h"

namespace millrace {
namespace {

class ControlGroups : public testing::Test {
 protected:
  void write(const std::filesystem::path& name, std::string_view content) const {
    create_folder((root_.path() / name).parent_path());
    File::create(root_.path() / name).append(bytes_of(content));
  }

  TemporaryFolder root_;
};

TEST_F(ControlGroups, TheTightestLimitOfAnyLevelHolds) {
  write("proc/self/cgroup", "0::/user.slice/a:b.service\n");
  write("sys/fs/cgroup/user.slice/a:b.service/memory.max", "max\n");
  write("sys/fs/cgroup/user.slice/a:b.service/memory.high", "max\n");
  write("sys/fs/cgroup/other.slice/memory.high", "1\n");
  EXPECT_EQ(control_group_room_bytes(root_.path()), std::nullopt);

  write("sys/fs/cgroup/memory.max", "9000\n");
  EXPECT_EQ(control_group_room_bytes(root_.path()), 9000U);
  write("sys/fs/cgroup/user.slice/a:b.service/memory.high", "8000\n");
  EXPECT_EQ(control_group_room_bytes(root_.path()), 8000U);
  write("sys/fs/cgroup/user.slice/memory.high", "8500\n");
  write("sys/fs/cgroup/user.slice/memory.stat", "anon_thp 7\nanon 1500\nfile 5000\n");
  EXPECT_EQ(control_group_room_bytes(root_.path()), 7000U);
  write("sys/fs/cgroup/user.slice/memory.high", "1000\n");
  EXPECT_EQ(control_group_room_bytes(root_.path()), 0U);

  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(control_group_cores(root_.path()), std::nullopt);
  write("sys/fs/cgroup/user.slice/cpu.max", "250000 100000\n");
  EXPECT_EQ(control_group_cores(root_.path()), 3U);
}

TEST_F(ControlGroups, TheFirstVersionHasATreeForEachController) {
  write("proc/self/cgroup", "4:memory:/jobs/7\n3:cpuset:/idle\n2:cpu,cpuacct:/batch\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/jobs/7/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/jobs/7/memory.stat", "rss 1\ntotal_rss 1000\n");
  EXPECT_EQ(control_group_room_bytes(root_.path()), 4000U);

  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(control_group_cores(root_.path()), std::nullopt);
  write("sys/fs/cgroup/cpu/batch/cpu.cfs_quota_us", "200000\n");
  write("sys/fs/cgroup/cpu/batch/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(control_group_cores(root_.path()), 2U);
}

}  // namespace
}  // namespace millrace
