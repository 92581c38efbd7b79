#include "storage/reading/read_scheduler.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "storage/reading/read_dispatcher.h"

namespace millrace {

bool Fetch::Piece::is_under_way() const {
  return std::any_of(tries.begin(), tries.end(), [](const Tries& home) { return home.under_way; });
}

Fetch::Fetch(const ShardRange& wanted_range, std::string weight_name, std::vector<Extent> extents, BufferPool pool,
             Priority first_priority, const std::optional<InPlaceMemory>& in_place)
    : range(wanted_range),
      name(std::move(weight_name)),
      priority(first_priority),
      buffers(std::move(pool)),
      buffer(in_place ? in_place->memory : buffers.take()),
      in_place_offset(in_place ? std::optional(in_place->offset) : std::nullopt),
      missing(extents.size()) {
  pieces.reserve(extents.size());
  for (Extent& extent : extents) {
    std::vector<Tries> tries(extent.homes.size());
    pieces.push_back({std::move(extent), std::move(tries)});
  }
  require(!pieces.empty() && buffer_offset(pieces.back()) + pieces.back().buffer_bytes() <= buffer->size_bytes(),
          "a range fits its buffer");
}

size_t Fetch::buffer_offset(const Piece& piece) const {
  return in_place_offset.value_or(0) + round_down(piece.extent.shard_offset, kPageBytes) -
         round_down(pieces.front().extent.shard_offset, kPageBytes);
}

Landed Fetch::assemble() {
  const std::shared_ptr<HostMemory> first_buffer = buffer;
  const std::byte* first_start = buffer->data() + in_place_offset.value_or(0);
  if (std::any_of(pieces.begin(), pieces.end(), [](const Piece& piece) { return piece.buffer_in_use; })) {
    buffer = buffers.take();
    in_place_offset.reset();
  }
  for (Piece& piece : pieces) {
    const std::byte* source = piece.landed_aside ? piece.landed_aside->data()
                                                 : first_start + (buffer_offset(piece) - in_place_offset.value_or(0));
    std::byte* destination = buffer->data() + buffer_offset(piece);
    if (source != destination) std::copy_n(source, piece.buffer_bytes(), destination);
    piece.landed_aside.reset();
    piece.buffer_in_use = false;
  }
  const uint64_t offset =
      in_place_offset.value_or(0) + range.offset - round_down(pieces.front().extent.shard_offset, kPageBytes);
  return {buffer, buffer->bytes().subspan(offset, range.size_bytes)};
}

namespace {

// How often a waiting pass looks for stragglers and for a cancellation.
constexpr std::chrono::milliseconds kWatchInterval(5);

// A desktop's core checks about as fast as the fastest drive reads, and a busy server's a third as fast.
size_t checker_count(size_t drives) { return std::clamp<size_t>(usable_cores() * 3 / 4, 1, 3 * drives); }

}  // namespace

ReadScheduler::ReadScheduler(const WeightMap& map, std::vector<std::unique_ptr<Drive>> drives,
                             const Cancellation& cancellation, const SchedulerOptions& options)
    : map_(map),
      cancellation_(cancellation),
      options_(options),
      checkers_(checker_count(drives.size()), WorkQueue::Kind::kBriefJobs),
      drives_(std::move(drives)),
      dispatcher_(std::make_shared<ReadDispatcher>(map.drives(), drives_, checkers_, options)) {}

ReadScheduler::~ReadScheduler() {
  const std::lock_guard lock(dispatcher_->mutex);
  dispatcher_->close();
}

std::shared_ptr<Fetch> ReadScheduler::start(const ShardRange& range, std::string name, const BufferPool& buffers,
                                            Priority priority) {
  auto fetch = std::make_shared<Fetch>(range, std::move(name), map_.extents_of(range), buffers, priority,
                                       map_.in_place_memory_of(range));
  const std::lock_guard lock(dispatcher_->mutex);
  dispatcher_->add(fetch);
  return fetch;
}

void ReadScheduler::promote(std::span<const std::shared_ptr<Fetch>> fetches) {
  const std::lock_guard lock(dispatcher_->mutex);
  dispatcher_->promote(fetches);
}

ReadScheduler::Status ReadScheduler::status_of(const Fetch& fetch) const {
  const std::lock_guard lock(dispatcher_->mutex);
  return {fetch.ended(), fetch.bytes_begun, fetch.last_drive, fetch.last_seconds, fetch.bytes_landed};
}

void ReadScheduler::wait_for_any(std::span<const std::shared_ptr<Fetch>> fetches,
                                 const std::function<bool()>& meanwhile) {
  const auto any_ended = [&] {
    return std::any_of(fetches.begin(), fetches.end(), [](const auto& fetch) { return fetch->ended(); });
  };
  std::unique_lock lock(dispatcher_->mutex);
  dispatcher_->watch_overdue_reads();
  if (!any_ended()) {
    const double start_seconds = now_seconds();
    if (meanwhile) {
      lock.unlock();
      while (std::none_of(fetches.begin(), fetches.end(), std::mem_fn(&Fetch::has_landed)) && meanwhile()) {
      }
      lock.lock();
    }
    while (!dispatcher_->fetch_ended.wait_for(lock, kWatchInterval, any_ended) && !cancellation_.requested()) {
      dispatcher_->watch_overdue_reads();
      // A wait for the Hub can take minutes, so its reason is told at once.
      lock.unlock();
      tell(map_.take_notices());
      lock.lock();
    }
    const double end_seconds = now_seconds();
    wait_seconds_ += end_seconds - start_seconds;
    if (options_.timeline) options_.timeline->add_span("read wait", "waiting", start_seconds, end_seconds);
  }
  const std::vector<std::string> notices = dispatcher_->take_notices();
  const bool ended = any_ended();
  lock.unlock();
  tell(notices);
  tell(map_.take_notices());
  if (!ended) throw Cancelled();
}

void ReadScheduler::tell(const std::vector<std::string>& notices) const {
  if (options_.notice) std::for_each(notices.begin(), notices.end(), options_.notice);
}

Landed ReadScheduler::finish(const std::shared_ptr<Fetch>& fetch) {
  wait_for_any({&fetch, 1});
  const std::lock_guard lock(dispatcher_->mutex);
  try {
    if (!fetch->failure.message.empty()) map_.fail_read(fetch->range, fetch->failure);
  } catch (ReadError& error) {
    error.range = fetch->range;
    throw;
  }
  return fetch->assemble();
}

double ReadScheduler::bytes_per_second() const {
  const std::lock_guard lock(dispatcher_->mutex);
  return dispatcher_->bytes_per_second();
}

std::vector<DriveCounters> ReadScheduler::drive_counters() const {
  const std::lock_guard lock(dispatcher_->mutex);
  return dispatcher_->counters();
}

std::vector<std::unique_ptr<Drive>> make_drives(const WeightMap& map) {
  std::vector<std::unique_ptr<Drive>> drives;
  for (const DriveInfo& info : map.drives()) {
    drives.push_back(info.kind == DriveKind::kPlain ? make_drive(info.bypasses_cache) : make_pread_drive());
  }
  return drives;
}

}  // namespace millrace
