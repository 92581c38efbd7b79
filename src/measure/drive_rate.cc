#include "measure/drive_rate.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstring>
#include <future>
#include <mutex>
#include <random>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/random.h"
#include "base/stopwatch.h"

namespace millrace {
namespace {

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

}  // namespace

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

double measure_drive_rate(const std::filesystem::path& folder, const Cancellation& cancellation,
                          std::optional<uint64_t> sample_bytes) {
  const double trial_seconds = std::clamp(ratio(sample_bytes.value_or(kDefaultSampleBytes), kGiB), 0.05, 0.6);
  DriveProbe probe(take_drive_sample(folder, sample_bytes, {}, cancellation));
  // The median overlooks a drive's waking up, or another program's burst.
  std::array<double, 3> rates{};
  for (double& rate : rates) rate = probe.bytes_per_second(kEnginePattern, trial_seconds, cancellation);
  std::ranges::sort(rates);
  return rates[1];
}

DriveProbe::DriveProbe(DriveSample sample)
    : sample_(std::move(sample)),
      drive_(make_drive(std::ranges::all_of(sample_.files, [](const auto& file) { return file->bypasses_cache(); }))) {}

double DriveProbe::bytes_per_second(ReadPattern pattern, double seconds, const Cancellation& cancellation) {
  require(pattern.read_bytes <= kMinSampleFileBytes, "every file of a sample holds a whole read");
  try {
    for (const auto& file : sample_.files) {
      if (file->size_bytes() < pattern.read_bytes) fail("{} has shrunk meanwhile; try again", quote_path(file->path()));
      file->drop_cached(0, 0);  // macOS serves even uncached reads from the pages that it has.
    }
    const double rate = measure_read_bytes_per_second(*drive_, sample_.files, pattern, seconds, cancellation);
    if (rate <= 0) fail("its files were emptied meanwhile; try again");
    return rate;
  } catch (const Error& error) {
    // A trial file's path does not tell which drive it is on.
    fail("cannot measure {}: {}", quote_path(sample_.folder), error.what());
  }
}

std::vector<double> measure_together(std::span<DriveProbe* const> probes, double seconds,
                                     const Cancellation& cancellation) {
  std::vector<std::future<double>> trials;
  for (DriveProbe* probe : probes) {
    trials.push_back(std::async(std::launch::async, [probe, seconds, &cancellation] {
      return probe->bytes_per_second(kEnginePattern, seconds, cancellation);
    }));
  }
  std::vector<double> rates(trials.size());
  std::ranges::transform(trials, rates.begin(), [](std::future<double>& trial) { return trial.get(); });
  return rates;
}

}  // namespace millrace
