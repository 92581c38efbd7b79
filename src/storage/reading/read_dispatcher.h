// The inside of the read scheduler. A weight's extents wait in a queue for each drive; this sends them to the drives,
// checks what lands, and asks another home when a read fails or is late.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <utility>

#include "storage/drives/drive.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {

// The scheduler's queues, which its caller and the drives' threads share. Every public function needs `mutex` held.
//
// Each wanted piece waits in the queue of the home that is expected to finish it first. Whenever that expectation has
// gone stale (a drive ran dry, slowed or failed, or a guess became a demand) all queues are simply made anew.
class ReadDispatcher : public std::enable_shared_from_this<ReadDispatcher> {
 public:
  ReadDispatcher(std::span<const DriveInfo> infos, std::span<const std::unique_ptr<Drive>> drives, WorkQueue& checkers,
                 SchedulerOptions options);

  void add(const std::shared_ptr<Fetch>& fetch);
  void promote(std::span<const std::shared_ptr<Fetch>> fetches);
  // Asks for stragglers elsewhere, and gives up on reads that hang.
  void watch_overdue_reads();
  // After this, reads that still end touch neither the drives nor the checkers.
  void close() { closed_ = true; }

  std::vector<std::string> take_notices() { return std::exchange(notices_, {}); }
  double bytes_per_second() const;
  std::vector<DriveCounters> counters() const;

  std::mutex mutex;
  std::condition_variable fetch_ended;

 private:
  // A piece at one of its homes.
  struct Order {
    std::weak_ptr<Fetch> fetch;
    size_t piece = 0;
    size_t home = 0;
    uint64_t read_bytes = 0;
  };

  struct Read {
    Order order;
    uint32_t drive = 0;
    std::shared_ptr<HostMemory> buffer;
    bool lands_aside = false;
    double start_seconds = 0;
    double straggles_seconds = 0;  // When it counts as a straggler.
    bool straggling = false;
    double overdue_seconds = 0;
    bool abandoned = false;
    std::string failure;  // In the words of a ByteSource.
  };

  struct Queue {
    std::deque<Order> orders;
    uint64_t size_bytes = 0;
  };

  struct Lane {
    std::string name;
    Drive* drive = nullptr;
    DriveMeter meter;
    Queue demands;
    Queue read_ahead;
    std::list<std::shared_ptr<Read>> in_flight;  // Oldest first.
    double planned_bytes_per_second = 0;
    double last_end_seconds = 0;
    // From bad to worse. A lane is used only for pieces that have no home in a better state.
    bool set_aside = false;  // It has failed a read. This lasts.
    bool stalled = false;    // It has a straggler, and has delivered nothing lately.
    bool hung = false;       // The same, for so long that it is not used at all.
    DriveCounters counters;
    DriveKind kind = DriveKind::kPlain;

    // Such a read has its own time-outs and retries, and its failure is the last word.
    bool may_download() const { return kind == DriveKind::kDownloads || kind == DriveKind::kHub; }
  };

  // Which drive reads what, and when.
  void plan_anew();
  void enqueue_wanted(const std::shared_ptr<Fetch>& fetch);
  void enqueue(const std::shared_ptr<Fetch>& fetch, size_t piece_index);
  bool plan_is_stale(const Lane& lane, double now) const;
  void feed_all();
  void feed(Lane& lane);
  void submit(Lane& lane, Fetch& fetch, const Order& order);

  // What follows from a read that ends, or does not.
  void on_read_ended(const std::shared_ptr<Read>& read, int64_t result);
  void retire(Lane& lane, const std::shared_ptr<Read>& read, double now);
  void settle(Read& read, const ReadFailure& failure);
  void record_fault(Lane& lane, const std::string& fault, const Fetch* fetch);
  void ask_elsewhere(Lane& lane, const Read& straggler);
  void give_up(Fetch& fetch, const Fetch::Piece& piece);

  WorkQueue& checkers_;
  BufferPool checking_buffers_{kMaxExtentBytes + kPageBytes};
  SchedulerOptions options_;
  std::vector<Lane> lanes_;
  std::deque<std::weak_ptr<Fetch>> fetches_;  // Oldest first.
  bool has_choices_ = false;                  // Some piece of the plan has several homes.
  double next_plan_seconds_ = 0;              // Keeps planning to a small share of the time.
  double watched_seconds_ = 0;
  std::vector<std::string> notices_;
  bool told_of_retry_ = false;
  bool closed_ = false;
};

// How often a piece is asked of one home before that home is given up.
inline constexpr uint8_t kTriesPerHome = 3;

}  // namespace millrace
