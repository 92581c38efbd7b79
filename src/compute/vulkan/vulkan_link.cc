#include "compute/vulkan/vulkan_link.h"

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "base/units.h"

namespace millrace::vulkan {
namespace {

constexpr size_t kStagedPieceBytes = 8 * kMiB;
// One core copies at a fraction of a link's rate.
constexpr size_t kMostStagingCores = 4;
constexpr size_t kStagingTaskBytes = 256 * kKiB;

struct Point {
  Lane* lane;
  uint64_t position;
};

Fence mark(Lane& lane) { return std::make_shared<Point>(Point{&lane, lane.submit()}); }
const Point& point_of(const Fence& fence) { return *static_cast<const Point*>(fence.get()); }

void hold(Lane& lane, const Fence& until) {
  if (until) lane.hold(*point_of(until).lane, point_of(until).position);
}

HostAccess granted_access(const std::shared_ptr<const Device>& device, HostAccess wanted) {
  const HostMemory trial(kMiB);
  if (wanted == HostAccess::kInPlace && Imports(device, true).try_to_import(trial)) return wanted;
  const bool imports = wanted != HostAccess::kStagedCopies && Imports(device, false).try_to_import(trial);
  return imports ? HostAccess::kDirectCopies : HostAccess::kStagedCopies;
}

}  // namespace

VulkanLink::Staging::Staging(const Device& device, Lane& uploads, Lane& downloads)
    : outward(device, uploads, MemoryKind::kHost, kStagedPieceBytes),
      inward(device, downloads, MemoryKind::kHost, kStagedPieceBytes),
      cores(std::min(kMostStagingCores, usable_cores())) {}

VulkanLink::VulkanLink(const std::shared_ptr<const Device>& device, Queue& queue, HostAccess access)
    : queue_(queue),
      access_(granted_access(device, access)),
      imports_(device, access_ == HostAccess::kInPlace),
      uploads_(*device, device->uploads()),
      downloads_(*device, device->downloads()) {
  queue.settle_copies = [this] {
    uploads_.settle();
    downloads_.settle();
  };
}

void VulkanLink::pin(const HostMemory& memory) {
  if (access_ == HostAccess::kStagedCopies || imports_.try_to_import(memory) || access_ != HostAccess::kInPlace) return;
  fail("the GPU refuses {} more of the host's memory; close other programs, lower --memory, or use --device cpu",
       format_bytes(memory.whole().size_bytes()));
}

const std::byte* VulkanLink::address_of(std::span<const std::byte> pinned) const {
  const auto [start, size_bytes] = imports_.find(pinned);
  require(size_bytes == pinned.size(), "weights that are read in place are pinned");
  return pointer_to(start.address);
}

Fence VulkanLink::mark_operations() { return mark(queue_.lane()); }

bool VulkanLink::has_passed(const Fence& fence) {
  return !fence || point_of(fence).lane->has_passed(point_of(fence).position);
}

void VulkanLink::wait_for(const Fence& fence) {
  if (fence) point_of(fence).lane->wait_for(point_of(fence).position);
}

void VulkanLink::hold_operations(const Fence& until) { hold(queue_.lane(), until); }

VulkanLink::Staging& VulkanLink::staging() {
  return staging_ ? *staging_ : staging_.emplace(queue_.device(), uploads_, downloads_);
}

void VulkanLink::copy_at_own_pace(Lane& lane, const Place& from, const Place& to, size_t size_bytes) const {
  for (auto left = static_cast<size_t>(slowdown_ * static_cast<double>(size_bytes)); left > 0;
       left -= std::min(left, size_bytes))
    lane.copy(from, to, std::min(left, size_bytes));
}

Fence VulkanLink::start_upload(std::span<const std::byte> host, void* destination, const Fence& after) {
  hold(uploads_, after);
  for (size_t done = 0; done < host.size();) {
    auto [from, size_bytes] = imports_.find(host.subspan(done));
    if (size_bytes == 0) {
      size_bytes = std::min(host.size() - done, kStagedPieceBytes);
      from = staging().outward.take(size_bytes);
      copy_in_parallel(staging().cores, host.subspan(done, size_bytes), from.mapped, kStagingTaskBytes);
    }
    copy_at_own_pace(uploads_, from, queue_.heap().place_of(vulkan::address_of(destination) + done), size_bytes);
    done += size_bytes;
  }
  return mark(uploads_);
}

Fence VulkanLink::start_download(const void* source, std::span<std::byte> host, const Fence& after) {
  hold(downloads_, after);
  for (size_t done = 0; done < host.size();) {
    auto [to, size_bytes] = imports_.find(host.subspan(done));
    const bool is_staged = size_bytes == 0;
    if (is_staged) {
      size_bytes = std::min(host.size() - done, kStagedPieceBytes);
      to = staging().inward.take(size_bytes);
    }
    copy_at_own_pace(downloads_, queue_.heap().place_of(vulkan::address_of(source) + done), to, size_bytes);
    if (is_staged) {
      downloads_.wait_for(downloads_.position());
      copy_in_parallel(staging().cores, {to.mapped, size_bytes}, host.data() + done, kStagingTaskBytes);
    }
    done += size_bytes;
  }
  return mark(downloads_);
}

double VulkanLink::time_ceiling(bool reads, size_t workgroups, const Buffer& zeros, uint32_t turns) {
  constexpr double kLeastSeconds = 0.008;
  struct Ceilings {
    VkDeviceAddress memory;
    uint32_t turns;
  };
  const auto time_runs = [&](size_t runs) {
    const Stopwatch time;
    for (size_t run = 0; run < runs; ++run)
      queue_.run({"ceilings", {reads ? 1U : 0U}}, {workgroups}, Ceilings{vulkan::address_of(zeros.address()), turns});
    queue_.finish();
    return time.seconds() / static_cast<double>(runs);
  };
  time_runs(1);  // Compiles it.
  return time_runs(1 + static_cast<size_t>(kLeastSeconds / time_runs(1)));
}

double VulkanLink::measure_memory_bytes_per_second() {
  constexpr uint64_t kWorkgroupBytes = 32 * kKiB;
  const uint64_t most_bytes = queue_.device().adapter().is_software ? 64 * kMiB
                              : shares_host_memory()                ? 512 * kMiB
                                                                    : 2000 * kMiB;
  const uint64_t workgroups =
      std::min({most_bytes, most_buffer_bytes(), free_memory_bytes() / 4 * 3}) / kWorkgroupBytes;
  return ratio(workgroups * kWorkgroupBytes,
               time_ceiling(true, workgroups, *queue_.allocate(workgroups * kWorkgroupBytes), 0));
}

double VulkanLink::measure_operations_per_second() {
  constexpr uint32_t kTurns = 128;
  const size_t workgroups = queue_.device().adapter().is_software ? 64 : 16384;
  return ratio(workgroups * 256 * kTurns * 64 * 2, time_ceiling(false, workgroups, *queue_.allocate(kKiB), kTurns));
}

}  // namespace millrace::vulkan
