#include "storage/reading/read_dispatcher.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "base/checksum.h"
#include "base/error.h"
#include "base/stopwatch.h"
#include "storage/formats/scale_codec.h"

namespace millrace {
namespace {

constexpr size_t kDeepQueueReads = 48;
// Reads in flight cannot be taken back. So guesses, and pieces that another drive might yet do sooner, are sent only
// as far ahead as keeps a drive busy: its latency and this much more.
constexpr double kGuessQueueSeconds = 0.2e-3;
constexpr double kChoiceQueueSeconds = 4e-3;
constexpr size_t kShallowQueueReads = 3;

constexpr double kStragglerFactor = 6;
// A drive's rate may drift by this factor before the plan is made again.
constexpr double kRateDrift = 1.3;

}  // namespace

ReadDispatcher::ReadDispatcher(std::span<const DriveInfo> infos, std::span<const std::unique_ptr<Drive>> drives,
                               WorkQueue& checkers, SchedulerOptions options)
    : checkers_(checkers), options_(std::move(options)) {
  require(infos.size() == drives.size(), "each drive of the map has a reader");
  for (size_t index = 0; index < infos.size(); ++index) {
    lanes_.push_back({infos[index].name, drives[index].get(), DriveMeter(infos[index].bytes_per_second)});
    lanes_.back().kind = infos[index].kind;
  }
}

void ReadDispatcher::add(const std::shared_ptr<Fetch>& fetch) {
  while (!fetches_.empty() && fetches_.front().expired()) fetches_.pop_front();
  fetches_.push_back(fetch);
  enqueue_wanted(fetch);
  feed_all();
}

void ReadDispatcher::promote(std::span<const std::shared_ptr<Fetch>> fetches) {
  for (const std::shared_ptr<Fetch>& fetch : fetches) fetch->priority = Priority::kDemand;
  plan_anew();
}

void ReadDispatcher::plan_anew() {
  const double start_seconds = now_seconds();
  for (Lane& lane : lanes_) {
    lane.demands = {};
    lane.read_ahead = {};
    lane.planned_bytes_per_second = lane.meter.bytes_per_second();
  }
  has_choices_ = false;
  std::erase_if(fetches_, [](const auto& fetch) { return fetch.expired(); });
  for (const bool demands : {true, false}) {
    for (const auto& entry : fetches_) {
      const std::shared_ptr<Fetch> fetch = entry.lock();
      if (fetch && (fetch->priority == Priority::kDemand) == demands) enqueue_wanted(fetch);
    }
  }
  const double end_seconds = now_seconds();
  next_plan_seconds_ = end_seconds + 20 * (end_seconds - start_seconds);
  feed_all();
}

bool ReadDispatcher::plan_is_stale(const Lane& lane, double now) const {
  if (!has_choices_ || now < next_plan_seconds_) return false;
  const double drift = lane.meter.bytes_per_second() / lane.planned_bytes_per_second;
  if (drift > kRateDrift || drift < 1 / kRateDrift) return true;
  const auto any_other_has = [&](Queue Lane::*queue) {
    return (lane.*queue).orders.empty() &&
           std::any_of(lanes_.begin(), lanes_.end(), [&](const Lane& other) { return !(other.*queue).orders.empty(); });
  };
  return any_other_has(&Lane::demands) || any_other_has(&Lane::read_ahead);
}

void ReadDispatcher::enqueue_wanted(const std::shared_ptr<Fetch>& fetch) {
  // Packed pieces take longest to check, so they go first, and a pass does not wait for their expansion.
  for (const bool packed : {true, false}) {
    for (size_t index = 0; index < fetch->pieces.size() && !fetch->ended(); ++index) {
      const Fetch::Piece& piece = fetch->pieces[index];
      if (piece.wanted && (piece.extent.homes.front().packed_bytes > 0) == packed) enqueue(fetch, index);
    }
  }
}

void ReadDispatcher::enqueue(const std::shared_ptr<Fetch>& fetch, size_t piece_index) {
  const Fetch::Piece& piece = fetch->pieces[piece_index];
  const bool is_demand = fetch->priority == Priority::kDemand;
  std::optional<size_t> best;
  std::tuple<bool, uint8_t, bool, double> best_rank;
  for (size_t home = 0; home < piece.tries.size(); ++home) {
    const Fetch::Tries& tries = piece.tries[home];
    const Lane& lane = lanes_[piece.extent.homes[home].drive];
    if (!piece.extent.homes[home].file || lane.hung || tries.under_way || tries.failures >= kTriesPerHome) continue;
    const uint64_t bytes_before =
        lane.meter.bytes_in_flight() + lane.demands.size_bytes + (is_demand ? 0 : lane.read_ahead.size_bytes);
    const double finish_seconds =
        static_cast<double>(bytes_before + piece.read_bytes(home)) / lane.meter.bytes_per_second();
    const std::tuple rank(lane.stalled, tries.failures, lane.set_aside, finish_seconds);
    has_choices_ |= best.has_value();
    if (!best || rank < best_rank) {
      best = home;
      best_rank = rank;
    }
  }
  if (best) {
    Lane& lane = lanes_[piece.extent.homes[*best].drive];
    // Nothing is downloaded on a guess. Once this is a demand, the plan is made anew.
    if (lane.kind == DriveKind::kHub && !is_demand) return;
    Queue& queue = is_demand ? lane.demands : lane.read_ahead;
    queue.orders.push_back({fetch, piece_index, *best, piece.read_bytes(*best)});
    queue.size_bytes += piece.read_bytes(*best);
  } else if (!piece.is_under_way()) {
    give_up(*fetch, piece);
  }
}

void ReadDispatcher::feed_all() {
  for (Lane& lane : lanes_) feed(lane);
}

void ReadDispatcher::feed(Lane& lane) {
  while (!closed_ && lane.in_flight.size() < kDeepQueueReads) {
    Queue& queue = lane.demands.orders.empty() ? lane.read_ahead : lane.demands;
    if (queue.orders.empty()) return;
    const Order& order = queue.orders.front();
    const std::shared_ptr<Fetch> fetch = order.fetch.lock();
    if (fetch && !fetch->ended() && fetch->pieces[order.piece].wanted) {
      const bool is_guess = fetch->priority == Priority::kGuess;
      if ((is_guess || fetch->pieces[order.piece].tries.size() > 1) && lane.in_flight.size() >= kShallowQueueReads) {
        const double queue_seconds =
            lane.meter.latency_seconds() + (is_guess ? kGuessQueueSeconds : kChoiceQueueSeconds);
        if (static_cast<double>(lane.meter.bytes_in_flight()) > queue_seconds * lane.meter.bytes_per_second()) return;
      }
      try {
        submit(lane, *fetch, order);
      } catch (const Error& no_memory) {
        // This may be a drive's thread, so the pass has to hear of it through the fetch.
        fetch->failure = {no_memory.what()};
        fetch_ended.notify_one();
      }
    }
    queue.size_bytes -= order.read_bytes;
    queue.orders.pop_front();
  }
}

void ReadDispatcher::submit(Lane& lane, Fetch& fetch, const Order& order) {
  Fetch::Piece& piece = fetch.pieces[order.piece];
  const Home& home = piece.extent.homes[order.home];
  const bool lands_aside = fetch.is_only_checked(home) || std::exchange(piece.buffer_in_use, true);
  const std::shared_ptr<HostMemory> buffer = fetch.is_only_checked(home) ? checking_buffers_.take()
                                             : lands_aside ? std::make_shared<HostMemory>(piece.buffer_bytes())
                                                           : fetch.buffer;
  const double now = now_seconds();
  lane.meter.begin_read(order.read_bytes, now);
  const double expected_seconds =
      lane.meter.latency_seconds() + static_cast<double>(lane.meter.bytes_in_flight()) / lane.meter.bytes_per_second();

  const auto read =
      std::make_shared<Read>(Read{order, home.drive, buffer, lands_aside, now,
                                  now + options_.straggler_seconds + kStragglerFactor * expected_seconds});
  piece.wanted = false;
  piece.tries[order.home].under_way = true;
  fetch.bytes_begun += piece.stored_bytes(order.home);
  lane.in_flight.push_back(read);
  lane.drive->submit(
      {home.file, home.offset - piece.lead_bytes(),
       read->buffer->bytes().subspan(lands_aside ? 0 : fetch.buffer_offset(piece), order.read_bytes),
       [dispatcher = shared_from_this(), read](int64_t result) { dispatcher->on_read_ended(read, result); },
       piece.lead_bytes(), piece.stored_bytes(order.home), &read->failure});
}

double ReadDispatcher::bytes_per_second() const {
  double total = 0;
  for (const Lane& lane : lanes_) total += lane.counters.bytes_read > 0 ? lane.meter.bytes_per_second() : 0;
  return total;
}

std::vector<DriveCounters> ReadDispatcher::counters() const {
  std::vector<DriveCounters> counters;
  for (const Lane& lane : lanes_) counters.emplace_back(lane.counters).busy_seconds = lane.meter.busy_seconds();
  return counters;
}

namespace {

// Every read takes the lock twice for a few microseconds, and to sleep on it and be woken costs ten times that.
std::unique_lock<std::mutex> lock_briefly(std::mutex& mutex) {
  constexpr double kSpinSeconds = 20e-6;
  std::unique_lock lock(mutex, std::defer_lock);
  for (const Stopwatch time; time.seconds() < kSpinSeconds;) {
    if (lock.try_lock()) return lock;
  }
  lock.lock();
  return lock;
}

std::string fault_in_result(const Fetch::Piece& piece, size_t home, int64_t result) {
  if (result < 0) return describe_errno(static_cast<int>(-result));
  return static_cast<uint64_t>(result) < piece.lead_bytes() + piece.stored_bytes(home) ? "the file ends early" : "";
}

// Leaves the extent as it is in its shard, and returns the fault if it is not.
std::string expand_and_check(std::span<std::byte> bytes, uint32_t packed_bytes, uint64_t checksum) {
  if ((packed_bytes == 0 || expand_scales(bytes, packed_bytes)) && checksum_of(bytes) == checksum) return "";
  if (packed_bytes > 0) bytes = bytes.first(packed_bytes);
  const bool zeros = std::all_of(bytes.begin(), bytes.end(), [](std::byte byte) { return byte == std::byte{0}; });
  return zeros ? "it gave zeros, which fail the checksum" : "its bytes fail the checksum";
}

}  // namespace

void ReadDispatcher::on_read_ended(const std::shared_ptr<Read>& read, int64_t result) {
  const std::unique_lock lock = lock_briefly(mutex);
  if (closed_) return;
  Lane& lane = lanes_[read->drive];
  const double now = now_seconds();
  const bool recovered = lane.stalled;
  lane.stalled = lane.hung = false;
  lane.last_end_seconds = now;
  if (read->abandoned) return plan_anew();
  retire(lane, read, now);
  lane.counters.bytes_read += static_cast<uint64_t>(std::max<int64_t>(result, 0));

  if (const std::shared_ptr<Fetch> fetch = read->order.fetch.lock()) {
    const Fetch::Piece& piece = fetch->pieces[read->order.piece];
    const std::string fault =
        read->failure.empty() ? fault_in_result(piece, read->order.home, result) : cause_of(read->failure);
    if (lane.may_download() && !read->failure.empty()) {
      ++lane.counters.faults;
      fetch->failure = {read->failure};
      fetch_ended.notify_one();
    } else if (fault.empty() && (piece.extent.checksum || piece.extent.witness)) {
      const auto bytes = read->buffer->bytes().subspan(
          (read->lands_aside ? 0 : fetch->buffer_offset(piece)) + piece.lead_bytes(), piece.extent.size_bytes);
      const uint32_t packed_bytes = piece.extent.homes[read->order.home].packed_bytes;
      checkers_.post([dispatcher = shared_from_this(), read, bytes, packed_bytes, checksum = piece.extent.checksum,
                      witness = piece.extent.witness, number = piece.extent.number] {
        const std::string found =
            checksum ? expand_and_check(bytes, packed_bytes, *checksum) : witness->see(number, bytes);
        const std::unique_lock checked_lock = lock_briefly(dispatcher->mutex);
        dispatcher->settle(*read, {found, true});
      });
    } else {
      settle(*read, {fault});
    }
  }
  feed(lane);
  if (recovered || plan_is_stale(lane, now)) plan_anew();
}

void ReadDispatcher::retire(Lane& lane, const std::shared_ptr<Read>& read, double now) {
  lane.in_flight.erase(std::find(lane.in_flight.begin(), lane.in_flight.end(), read));
  lane.meter.end_read(read->order.read_bytes, read->start_seconds, now);
  if (options_.timeline && lane.in_flight.empty()) {
    options_.timeline->add_span(fmt::format("drive {}", read->drive + 1), "reading", lane.meter.busy_since_seconds(),
                                now);
  }
}

void ReadDispatcher::settle(Read& read, const ReadFailure& failure) {
  const std::string& fault = failure.message;
  // The buffer is released under the lock. Otherwise a pass that finishes with it first would allocate, and pin,
  // another.
  const std::shared_ptr<HostMemory> buffer = read.abandoned ? read.buffer : std::move(read.buffer);
  const std::shared_ptr<Fetch> fetch = read.order.fetch.lock();
  if (!fault.empty()) record_fault(lanes_[read.drive], fault, fetch.get());
  if (!fetch) return;
  Fetch::Piece& piece = fetch->pieces[read.order.piece];
  Fetch::Tries& tries = piece.tries[read.order.home];
  tries.under_way = false;
  // An abandoned read may land at any time, so its part of the buffer is never trusted again.
  if (!read.lands_aside && !read.abandoned) piece.buffer_in_use = false;
  if (piece.landed) return;

  if (fault.empty()) {
    piece.landed = true;
    piece.wanted = false;
    if (read.lands_aside && !fetch->is_only_checked(piece.extent.homes[read.order.home])) piece.landed_aside = buffer;
    if (lanes_.size() == 1 && !piece.last_fault.message.empty() && !std::exchange(told_of_retry_, true)) {
      notices_.push_back(
          fmt::format("reading {} took another try ({}); check the drive", fetch->name, piece.last_fault.message));
    }
    fetch->bytes_landed += piece.stored_bytes(read.order.home);
    fetch->last_drive = read.drive;
    fetch->last_seconds = now_seconds();
    if (--fetch->missing == 0) fetch_ended.notify_one();
  } else {
    tries.failures = read.abandoned ? kTriesPerHome : tries.failures + 1;
    piece.wanted = true;
    piece.last_fault.has_wrong_bytes = failure.has_wrong_bytes;
    piece.last_fault.message =
        fmt::format("drive {}, file {}: {}", quote(lanes_[read.drive].name),
                    quote_path(piece.extent.homes[read.order.home].file->path().filename()), fault);
    plan_anew();
  }
}

void ReadDispatcher::record_fault(Lane& lane, const std::string& fault, const Fetch* fetch) {
  ++lane.counters.faults;
  // A lone drive cannot be set aside. What there is to say of it depends on how the next try goes.
  if (std::exchange(lane.set_aside, true) || lanes_.size() == 1) return;
  notices_.push_back(
      fmt::format("drive {} failed to deliver {} ({}); it is set aside, and used only for what no other drive has",
                  quote(lane.name), fetch != nullptr ? fetch->name : "a read", fault));
}

void ReadDispatcher::give_up(Fetch& fetch, const Fetch::Piece& piece) {
  const Home& home = piece.extent.homes.front();
  const std::string cause = !piece.last_fault.message.empty()
                                ? piece.last_fault.message
                                : fmt::format("drive {}: {}", quote(lanes_[home.drive].name),
                                              home.file ? "it does not answer" : "it is missing");
  fetch.failure.has_wrong_bytes = piece.last_fault.has_wrong_bytes;
  fetch.failure.message =
      fmt::format("cannot read {} from {}; {}check the drive, or give a good copy of the shards with --mirror",
                  fetch.name, cause, piece.tries.size() > 1 ? "its other homes failed too, so " : "");
  fetch_ended.notify_one();
}

void ReadDispatcher::watch_overdue_reads() {
  // Only time spent watching counts, so that a process that was suspended does not take its drives for hung.
  constexpr double kMaxWatchStepSeconds = 0.1;
  const double now = now_seconds();
  const double step_seconds = std::min(now - std::exchange(watched_seconds_, now), kMaxWatchStepSeconds);
  bool changed = false;
  for (Lane& lane : lanes_) {
    if (lane.may_download()) continue;
    std::vector<std::shared_ptr<Read>> hung;
    for (const std::shared_ptr<Read>& read : lane.in_flight) {
      if (now < read->straggles_seconds) continue;
      if (!std::exchange(read->straggling, true)) {
        ask_elsewhere(lane, *read);
        changed = true;
      }
      // One late delivery does not show that a drive works while its other reads stay out.
      if (now > lane.last_end_seconds + options_.straggler_seconds) changed |= !std::exchange(lane.stalled, true);
      read->overdue_seconds += step_seconds;
      if (read->overdue_seconds > options_.hung_seconds) hung.push_back(read);
    }
    for (const std::shared_ptr<Read>& read : hung) {
      // Reads that passed it show that the drive itself still answers.
      lane.hung = lane.stalled;
      read->abandoned = changed = true;
      retire(lane, read, now);
      settle(*read, {"no answer in " + format_duration(options_.hung_seconds)});
    }
  }
  if (changed) plan_anew();
}

void ReadDispatcher::ask_elsewhere(Lane& lane, const Read& straggler) {
  const std::shared_ptr<Fetch> fetch = straggler.order.fetch.lock();
  if (!fetch) return;
  Fetch::Piece& piece = fetch->pieces[straggler.order.piece];
  if (piece.landed || piece.tries.size() == 1) return;
  piece.wanted = true;
  ++lane.counters.stragglers;
}

}  // namespace millrace
