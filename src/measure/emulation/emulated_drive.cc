#include "measure/emulation/emulated_drive.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "base/units.h"
#include "install/placement/planner.h"
#include "storage/formats/extents.h"

namespace millrace {

struct EmulatedDrive::Queue {
  struct Entry {
    DriveRead read;
    double due_seconds = 0;         // Until its turn comes, the earliest that its transfer may start.
    std::optional<int64_t> result;  // The real drive's.
  };
  using Entries = std::deque<std::shared_ptr<Entry>>;

  explicit Queue(const DriveEmulation& settings) : emulation(settings), random(settings.seed) {}

  void serve() {
    constexpr double kIdleSeconds = 1;
    ask_for_prompt_wake_ups();
    std::unique_lock lock(mutex);
    while (!stopping) {
      const double now = now_seconds();
      if (!transferring && !waiting.empty()) start_transfer();
      if (transferring && transferring->due_seconds <= now) {
        end_transfer();
      } else if (!deliver_one(lock, now)) {
        double wake_seconds = transferring ? transferring->due_seconds : now + kIdleSeconds;
        for (const auto& entry : arriving) {
          if (entry->result) wake_seconds = std::min(wake_seconds, entry->due_seconds);
        }
        changed.wait_for(lock, std::chrono::duration<double>(wake_seconds - now));
      }
    }
  }

  // The clock runs from when the last transfer was due, so this thread's own lateness costs the drive nothing.
  void start_transfer() {
    transferring = std::move(waiting.front());
    waiting.pop_front();
    free_seconds = std::max(free_seconds, transferring->due_seconds) +
                   static_cast<double>(transferring->read.destination.size()) / emulation.bytes_per_second;
    transferring->due_seconds = free_seconds;
  }

  void end_transfer() {
    if (happens(emulation.faults.delay)) transferring->due_seconds += emulation.delay_seconds;
    (is_lost() && emulation.hangs_when_lost ? hung : arriving).push_back(std::move(transferring));
  }

  bool deliver_one(std::unique_lock<std::mutex>& lock, double now) {
    const auto ready = std::find_if(arriving.begin(), arriving.end(),
                                    [now](const auto& entry) { return entry->result && entry->due_seconds <= now; });
    if (ready == arriving.end()) return false;
    const DriveRead read = std::move((*ready)->read);
    const int64_t result = spoil(read.destination, (*ready)->result.value_or(0));
    if (std::isfinite(emulation.bytes_per_second)) {
      ++paced_reads;
      lateness_seconds += now - (*ready)->due_seconds;
    }
    arriving.erase(ready);
    ++delivered;
    lock.unlock();
    read.done(result);
    lock.lock();
    return true;
  }

  // Damage lands only now, so that a delayed read also shows whether its buffer was handed on too early.
  int64_t spoil(std::span<std::byte> bytes, int64_t result) {
    if (result <= 0) return result;
    const auto size_bytes = static_cast<uint64_t>(result);
    const FaultChances& faults = emulation.faults;
    if (is_lost() || happens(faults.error)) {
      std::fill(bytes.begin(), bytes.end(), std::byte{0xff});
      return is_lost() ? -ENODEV : -EIO;
    }
    if (happens(faults.short_read)) {
      const std::span<std::byte> rest = bytes.subspan(random.below(size_bytes));
      std::fill(rest.begin(), rest.end(), std::byte{0xff});
      return static_cast<int64_t>(bytes.size() - rest.size());
    }
    if (happens(faults.zeros)) std::fill(bytes.begin(), bytes.end(), std::byte{0});
    if (happens(faults.flipped_bit)) bytes[random.below(size_bytes)] ^= std::byte{1} << random.below(8);
    return result;
  }

  bool happens(double chance) { return chance > 0 && random.uniform() < chance; }
  bool is_lost() const { return delivered >= emulation.reads_until_lost; }

  std::mutex mutex;
  std::condition_variable changed;
  DriveEmulation emulation;
  Random random;
  Entries waiting;
  std::shared_ptr<Entry> transferring;
  Entries arriving;
  Entries hung;
  double free_seconds = 0;
  uint64_t delivered = 0;
  uint64_t paced_reads = 0;
  double lateness_seconds = 0;  // Of those, summed.
  bool stopping = false;
};

EmulatedDrive::EmulatedDrive(std::unique_ptr<Drive> real, const DriveEmulation& emulation)
    : queue_(std::make_shared<Queue>(emulation)),
      real_(std::move(real)),
      thread_([queue = queue_] { queue->serve(); }) {}

EmulatedDrive::~EmulatedDrive() {
  const std::lock_guard lock(queue_->mutex);
  queue_->stopping = true;
  queue_->changed.notify_one();
}

void EmulatedDrive::submit(DriveRead read) {
  const std::lock_guard lock(queue_->mutex);
  const auto entry =
      std::make_shared<Queue::Entry>(Queue::Entry{read, now_seconds() + queue_->emulation.latency_seconds});
  if (real_->is_in_place(read)) {
    entry->result = static_cast<int64_t>(read.destination.size());
  } else {
    read.done = [queue = queue_, entry](int64_t result) {
      const std::lock_guard inner_lock(queue->mutex);
      entry->result = result;
      if (!queue->arriving.empty()) queue->changed.notify_one();
    };
    real_->submit(std::move(read));
  }
  queue_->waiting.push_back(entry);
  if (!queue_->transferring) queue_->changed.notify_one();
}

void EmulatedDrive::set_speed(double bytes_per_second, double latency_seconds) {
  const std::lock_guard lock(queue_->mutex);
  queue_->emulation.bytes_per_second = bytes_per_second;
  queue_->emulation.latency_seconds = latency_seconds;
}

double EmulatedDrive::take_mean_lateness_seconds() {
  const std::lock_guard lock(queue_->mutex);
  return ratio(std::exchange(queue_->lateness_seconds, 0), std::exchange(queue_->paced_reads, 0));
}

std::vector<EmulatedDrive*> emulate_in_place(std::vector<std::unique_ptr<Drive>>& drives) {
  std::vector<EmulatedDrive*> emulated;
  for (std::unique_ptr<Drive>& drive : drives) {
    auto wrapper = std::make_unique<EmulatedDrive>(std::move(drive), DriveEmulation{});
    emulated.push_back(wrapper.get());
    drive = std::move(wrapper);
  }
  return emulated;
}

namespace {

// A server's core copies 5 to 10 GB/s, and other cores must be left to check what these deliver.
constexpr size_t kMaxThreads = 8;

class MemoryDrive final : public Drive {
 public:
  MemoryDrive(std::shared_ptr<const HostMemory> content, std::shared_ptr<WorkQueue> threads)
      : content_(std::move(content)), threads_(std::move(threads)) {}

  std::string_view method() const override { return "copying"; }

  bool is_in_place(const DriveRead& read) const override {
    return read.destination.data() == content_->data() + read.offset;
  }

  void submit(DriveRead read) override {
    threads_->post([content = content_, read = std::move(read)] {
      const uint64_t offset = std::min<uint64_t>(read.offset, content->size_bytes());
      const size_t size_bytes = std::min<uint64_t>(read.destination.size(), content->size_bytes() - offset);
      if (read.destination.data() != content->data() + offset)
        std::memcpy(read.destination.data(), content->data() + offset, size_bytes);
      read.done(static_cast<int64_t>(size_bytes));
    });
  }

 private:
  std::shared_ptr<const HostMemory> content_;
  std::shared_ptr<WorkQueue> threads_;
};

}  // namespace

std::vector<std::unique_ptr<Drive>> make_memory_drives(const std::shared_ptr<const HostMemory>& content, size_t count) {
  const auto threads = std::make_shared<WorkQueue>(std::min(usable_cores(), kMaxThreads), WorkQueue::Kind::kBriefJobs);
  std::vector<std::unique_ptr<Drive>> drives;
  while (drives.size() < count) drives.push_back(std::make_unique<MemoryDrive>(content, threads));
  return drives;
}

namespace {

class EmulatedStriping final : public WeightMap {
 public:
  EmulatedStriping(const StoredModel& model, std::span<const double> rates, size_t copies, const ByteProgress& progress)
      : real_(model.map), grid_(model.catalogue), checksums_(grid_.size()) {
    const bool bypasses_cache = std::all_of(real_->drives().begin(), real_->drives().end(),
                                            [](const DriveInfo& drive) { return drive.bypasses_cache; });
    DriveKind kind = DriveKind::kPlain;
    for (const DriveInfo& drive : real_->drives()) kind = std::max(kind, drive.kind);
    if (kind > DriveKind::kLoose) fail("drives are emulated only for a whole model; run millrace setup --full first");
    std::vector<PlanDrive> plan;
    for (const double rate : rates) {
      require(rate > 0, "an emulated drive has a rate");
      plan.push_back({rate});
      drives_.push_back({fmt::format("emulated drive {}", plan.size()), bypasses_cache, rate, kind});
    }
    homes_ = plan_homes(grid_, plan, static_cast<double>(copies), {}, nullptr, real_packed_sizes());
    compute_missing_checksums(progress);
  }

  const std::vector<DriveInfo>& drives() const override { return drives_; }

  std::vector<Extent> extents_of(const ShardRange& range) const override {
    std::vector<Extent> extents = real_->extents_of(range);
    const IndexRange indices = grid_.extents_of(range);
    require(extents.size() == indices.size(), "the model has the usual extents");
    size_t index = indices.first;
    for (Extent& extent : extents) {
      const Home real = std::move(extent.homes.front());
      extent.homes.clear();
      for_each_drive(homes_[index], [&](size_t drive) {
        extent.homes.push_back({static_cast<uint32_t>(drive), real.file, real.offset, real.packed_bytes});
      });
      if (!extent.checksum) extent.checksum = checksums_[index];
      ++index;
    }
    return extents;
  }

  std::optional<InPlaceMemory> in_place_memory_of(const ShardRange& range) const override {
    return real_->in_place_memory_of(range);
  }
  void fail_read(const ShardRange& range, const ReadFailure& failure) const override {
    real_->fail_read(range, failure);
  }

 private:
  PackedSizes real_packed_sizes() const {
    PackedSizes packed;
    for (const ShardSegment& segment : grid_.segments()) {
      if (segment.kind != ShardSegment::Kind::kExpert) continue;
      size_t index = segment.extents.first;
      for (const Extent& extent : real_->extents_of(segment.range))
        packed.set(index++, extent.homes.front().packed_bytes);
    }
    return packed;
  }

  void compute_missing_checksums(const ByteProgress& progress) {
    std::vector<size_t> missing;
    uint64_t missing_bytes = 0;
    for (const ShardSegment& segment : grid_.segments()) {
      if (segment.kind == ShardSegment::Kind::kFiller) continue;
      size_t index = segment.extents.first;
      for (const Extent& extent : real_->extents_of(segment.range)) {
        if (!extent.checksum) {
          missing.push_back(index);
          missing_bytes += extent.size_bytes;
        }
        ++index;
      }
    }
    if (missing.empty()) return;
    BulkWorkers(missing_bytes, progress).for_each({0, missing.size()}, [&](size_t task, const HostMemory& buffer) {
      const ShardRange range = grid_.range_of(missing[task]);
      const Home home = real_->extents_of(range).front().homes.front();
      checksums_[missing[task]] = checksum_of(read_extent(*home.file, home.offset, range.size_bytes, buffer));
      return range.size_bytes;
    });
  }

  std::shared_ptr<const WeightMap> real_;
  ExtentGrid grid_;
  std::vector<uint64_t> checksums_;  // Where the real map has none.
  std::vector<DriveInfo> drives_;
  std::vector<DriveSet> homes_;
};

}  // namespace

std::shared_ptr<const WeightMap> emulate_striping(const StoredModel& model, std::span<const double> bytes_per_second,
                                                  size_t copies, const ByteProgress& progress) {
  if (bytes_per_second.size() > kMaxDrives) {
    fail("{} drives are more than the limit of {}; emulate fewer", bytes_per_second.size(), kMaxDrives);
  }
  if (copies < 1 || copies > bytes_per_second.size()) {
    fail("{} copies do not go on {} drives; ask for at least one, and at most one for each drive", copies,
         bytes_per_second.size());
  }
  return std::make_shared<EmulatedStriping>(model, bytes_per_second, copies, progress);
}

}  // namespace millrace
