#include "measure/ceilings.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <random>

#include "backend/cpu/kernels.h"
#include "base/error.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "base/system.h"

namespace millrace {
namespace {

constexpr size_t kTrialMemoryBytes = kGiB;
constexpr size_t kTaskBytes = 2 * kMiB;
constexpr size_t kUploadPieceBytes = 16 * kMiB;  // About an expert.
constexpr size_t kUploadPieces = 16;

// Keeps a queue full until the time is up.
struct ReadTrial : std::enable_shared_from_this<ReadTrial> {
  ReadTrial(Drive& target, std::span<const std::shared_ptr<const File>> sources, ReadPattern shape)
      : drive(target),
        files(sources.begin(), sources.end()),
        pattern(shape),
        memory(shape.read_bytes * shape.queue_depth) {
    std::memset(memory.data(), 0, memory.size_bytes());
    for (const auto& file : files)
      first_blocks.push_back(first_blocks.back() + file->size_bytes() / pattern.read_bytes);
    require(first_blocks.back() > 0, "a trial has something to read");
  }

  void submit(size_t slot) {
    const uint64_t block = random.below(first_blocks.back());
    const auto file = static_cast<size_t>(std::upper_bound(first_blocks.begin(), first_blocks.end(), block) -
                                          first_blocks.begin() - 1);
    ++in_flight;
    drive.submit({files[file], (block - first_blocks[file]) * pattern.read_bytes,
                  memory.bytes().subspan(slot * pattern.read_bytes, pattern.read_bytes),
                  [trial = shared_from_this(), slot, file](int64_t result) { trial->complete(slot, file, result); }});
  }

  void complete(size_t slot, size_t file, int64_t result) {
    const std::lock_guard lock(mutex);
    --in_flight;
    if (result < 0) {
      failure =
          fmt::format("cannot read {}: {}", quote_path(files[file]->path()), describe_errno(static_cast<int>(-result)));
    } else {
      bytes += static_cast<uint64_t>(result);
    }
    last_seconds = now_seconds();
    if (failure.empty() && last_seconds < end_seconds) submit(slot);
    if (in_flight == 0) drained.notify_one();
  }

  Drive& drive;
  std::vector<std::shared_ptr<const File>> files;
  std::vector<uint64_t> first_blocks = {0};
  ReadPattern pattern;
  HostMemory memory;
  // Repeating an earlier trial's places would measure the drive's own cache.
  Random random{std::random_device()()};

  std::mutex mutex;
  std::condition_variable drained;
  size_t in_flight = 0;
  uint64_t bytes = 0;
  double end_seconds = 0;
  double last_seconds = 0;
  std::string failure;
};

// Every piece goes to the same place, so that this needs little of the backend's memory.
double measure_upload_bytes_per_second(Backend& backend, const HostMemory& memory) {
  const std::unique_ptr<Buffer> destination = backend.allocate(kUploadPieceBytes);
  Link& link = *backend.link();
  link.pin(memory);
  backend.finish();
  const Stopwatch time;
  Fence last;
  for (size_t offset = 0; offset < memory.size_bytes(); offset += kUploadPieceBytes)
    last = link.start_upload(memory.bytes().subspan(offset, kUploadPieceBytes), destination->address(), {});
  link.wait_for(last);
  return static_cast<double>(memory.size_bytes()) / time.seconds();
}

}  // namespace

HostMemory make_trial_memory(ThreadPool& pool) {
  if (available_memory_bytes() < kTrialMemoryBytes)
    fail("measuring memory bandwidth takes {} more than is available; close other programs",
         format_bytes(kTrialMemoryBytes));
  HostMemory memory(kTrialMemoryBytes);
  pool.for_each(kTrialMemoryBytes / kTaskBytes,
                [&](size_t task, size_t) { std::memset(memory.data() + task * kTaskBytes, 1, kTaskBytes); });
  return memory;
}

double measure_memory_bytes_per_second(ThreadPool& pool, const HostMemory& memory) {
  constexpr size_t kTaskFloats = kTaskBytes / sizeof(float);
  const size_t tasks = memory.size_bytes() / kTaskBytes;
  double best = 0;
  for (const size_t streams : {1, 2, 4, 8}) {
    const Stopwatch time;
    pool.for_each(tasks, [&](size_t task, size_t) {
      supported_kernels().front().saturate_memory(memory.as<float>() + task * kTaskFloats, kTaskFloats, streams);
    });
    best = std::max(best, static_cast<double>(tasks * kTaskBytes) / time.seconds());
  }
  return best;
}

double measure_operations_per_second(ThreadPool& pool) {
  constexpr size_t kTaskIterations = 1'000'000;
  constexpr size_t kTasksPerThread = 50;
  std::atomic<uint64_t> operations = 0;
  const Stopwatch time;
  pool.for_each(kTasksPerThread * pool.size(), [&](size_t, size_t) {
    operations += static_cast<uint64_t>(supported_kernels().front().saturate_arithmetic(kTaskIterations));
  });
  return static_cast<double>(operations) / time.seconds();
}

void raise_to_trial(Ceilings& best, ThreadPool& pool, const HostMemory& memory) {
  best.memory_bytes_per_second = std::max(best.memory_bytes_per_second, measure_memory_bytes_per_second(pool, memory));
  best.operations_per_second = std::max(best.operations_per_second, measure_operations_per_second(pool));
}

Ceilings measure_ceilings(Backend& backend, size_t threads, const Cancellation& cancellation,
                          const std::function<void(double share_done)>& progress) {
  constexpr size_t kTrials = 3;
  Link* link = backend.link();
  ThreadPool pool(link != nullptr ? 1 : threads, cancellation);
  const HostMemory memory = link != nullptr ? HostMemory(kUploadPieces * kUploadPieceBytes) : make_trial_memory(pool);
  if (link != nullptr) memory.touch();
  Ceilings best;
  const auto raise = [](double& ceiling, double trial) { ceiling = std::max(ceiling, trial); };
  for (size_t trial = 0; trial < kTrials; ++trial) {
    progress(ratio(trial, kTrials));
    if (link == nullptr) {
      raise_to_trial(best, pool, memory);
    } else {
      raise(best.memory_bytes_per_second, link->measure_memory_bytes_per_second());
      raise(best.operations_per_second, link->measure_operations_per_second());
      raise(best.link_bytes_per_second, measure_upload_bytes_per_second(backend, memory));
    }
  }
  return best;
}

double measure_read_bytes_per_second(Drive& drive, std::span<const std::shared_ptr<const File>> files,
                                     ReadPattern pattern, double seconds, const Cancellation& cancellation) {
  constexpr double kHungSeconds = 30;
  constexpr std::chrono::milliseconds kCancellationPoll(50);
  const auto trial = std::make_shared<ReadTrial>(drive, files, pattern);
  std::unique_lock lock(trial->mutex);
  const double start_seconds = now_seconds();
  trial->end_seconds = start_seconds + seconds;
  for (size_t slot = 0; slot < pattern.queue_depth; ++slot) trial->submit(slot);
  while (!trial->drained.wait_for(lock, kCancellationPoll, [&] { return trial->in_flight == 0; })) {
    if (cancellation.requested()) {
      trial->end_seconds = 0;
      break;
    }
    if (now_seconds() > trial->end_seconds + kHungSeconds) {
      trial->failure = fmt::format("reads of {} do not end", quote_path(files[0]->path()));
      break;
    }
  }
  cancellation.throw_if_requested();
  if (!trial->failure.empty()) fail("{}; check the drive", trial->failure);
  return static_cast<double>(trial->bytes) / (trial->last_seconds - start_seconds);
}

}  // namespace millrace
