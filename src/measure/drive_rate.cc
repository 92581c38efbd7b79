#include "measure/drive_rate.h"

#include <algorithm>
#include <array>
#include <future>

#include "base/error.h"

namespace millrace {

double measure_drive_rate(const std::filesystem::path& folder, const Cancellation& cancellation) {
  constexpr double kTrialSeconds = 0.6;
  DriveProbe probe(take_drive_sample(folder, std::nullopt, {}, cancellation));
  // The median overlooks a drive's waking up, or another program's burst.
  std::array<double, 3> rates{};
  for (double& rate : rates) rate = probe.bytes_per_second(kEnginePattern, kTrialSeconds, cancellation);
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
