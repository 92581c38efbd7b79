#include "measure/emulation/emulated_drive.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "base/random.h"
#include "base/stopwatch.h"
#include "base/units.h"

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

}  // namespace millrace
