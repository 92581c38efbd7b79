#include "storage/reading/read_dispatcher.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "base/error.h"

namespace millrace {
namespace {

constexpr size_t kDeepQueueReads = 48;
// Reads in flight cannot be taken back. So guesses, and pieces that another drive might yet do sooner, are sent only
// as far ahead as keeps a drive busy: its latency and this much more.
constexpr double kGuessQueueSeconds = 1e-3;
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
  for (size_t index = 0; index < fetch->pieces.size() && !fetch->ended(); ++index) {
    if (fetch->pieces[index].wanted) enqueue(fetch, index);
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
        fetch->failure = no_memory.what();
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
  const bool lands_aside = std::exchange(piece.buffer_in_use, true);
  const std::shared_ptr<HostMemory> buffer =
      lands_aside ? std::make_shared<HostMemory>(piece.buffer_bytes()) : fetch.buffer;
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

}  // namespace millrace
