#include "measure/model_drives.h"

#include <algorithm>
#include <deque>
#include <future>
#include <set>

#include "base/stopwatch.h"
#include "measure/read_trial.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {
namespace {

using Files = std::vector<std::shared_ptr<const File>>;

std::vector<Files> expert_files_by_drive(const StoredModel& model) {
  std::vector<std::set<std::shared_ptr<const File>>> found(model.map->drives().size());
  for (const std::vector<ShardRange>& layer : model.catalogue.experts) {
    if (layer.empty()) continue;
    for (const Extent& extent : model.map->extents_of(layer.front())) {
      for (const Home& home : extent.homes) {
        if (!home.file) continue;
        if (home.file->source() == nullptr) {
          found[home.drive].insert(home.file);
        } else if (const auto place = home.file->source()->place_of(home.offset); place && place->offset == 0) {
          found[home.drive].insert(std::make_shared<File>(File::open_uncached(place->path)));
        }
      }
    }
  }
  std::vector<Files> files;
  for (const auto& of_drive : found) {
    if (!of_drive.empty()) files.emplace_back(of_drive.begin(), of_drive.end());
  }
  return files;
}

double measure_drive(const Files& files, ReadPattern pattern, const Cancellation& cancellation) {
  // Long enough to settle, but a small model would only be read over and over from the drive's own cache.
  constexpr double kMaxSeconds = 3;
  constexpr double kMinSeconds = 0.1;
  uint64_t largest_bytes = 0;
  uint64_t total_bytes = 0;
  for (const auto& file : files) {
    largest_bytes = std::max(largest_bytes, file->size_bytes());
    total_bytes += file->size_bytes();
  }
  pattern.read_bytes = std::min<uint64_t>(pattern.read_bytes, round_down(largest_bytes, kPageBytes));
  if (pattern.read_bytes == 0) return 0;
  const double seconds = std::clamp(ratio(total_bytes, kGiB), kMinSeconds, kMaxSeconds);
  return measure_read_bytes_per_second(*make_drive(files.front()->bypasses_cache()), files, pattern, seconds,
                                       cancellation);
}

}  // namespace

double measure_model_drives(const StoredModel& model, const Cancellation& cancellation) {
  const std::vector<Files> drives = expert_files_by_drive(model);
  double best = 0;
  for (const ReadPattern pattern : {ReadPattern{512 * kKiB, 48}, ReadPattern{kMiB, 16}, ReadPattern{4 * kMiB, 16}}) {
    std::vector<std::future<double>> rates;
    rates.reserve(drives.size());
    for (const Files& files : drives)
      rates.push_back(std::async(std::launch::async, measure_drive, files, pattern, std::cref(cancellation)));
    double total = 0;
    for (std::future<double>& rate : rates) total += rate.get();
    best = std::max(best, total);
  }
  return best;
}

double measure_checked_bytes_per_second(const StoredModel& model, const WeightMap& map,
                                        std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation) {
  constexpr double kSeconds = 0.3;
  constexpr size_t kExpertsInFlight = 16;
  const BufferPool buffers(ReadScheduler::buffer_bytes_for(expert_layout(model.config.moe).size_bytes));
  buffers.stock(kExpertsInFlight);
  ReadScheduler scheduler(map, std::move(drives), cancellation);
  std::deque<std::shared_ptr<Fetch>> fetches;
  uint64_t bytes = 0;
  const auto finish_all_but = [&](size_t count) {
    for (; fetches.size() > count; fetches.pop_front()) bytes += scheduler.finish(fetches.front()).bytes.size();
  };
  const Stopwatch time;
  for (const std::vector<ShardRange>& layer : model.catalogue.experts) {
    for (size_t expert = 0; expert < layer.size() && time.seconds() < kSeconds; ++expert) {
      finish_all_but(kExpertsInFlight - 1);
      fetches.push_back(scheduler.start(layer[expert], "an expert", buffers));
    }
  }
  finish_all_but(0);
  return static_cast<double>(bytes) / time.seconds();
}

}  // namespace millrace
