#include "measure/benchmark.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "measure/emulation/emulated_drive.h"
#include "measure/floor.h"
#include "measure/prediction.h"
#include "measure/workload.h"

namespace millrace {
namespace {

constexpr double kSlowdown = 4;

using Passes = std::vector<Workload::Pass>;

class Benchmark {
 public:
  Benchmark(Engine& engine, const BenchmarkOptions& options, const BenchmarkProgress& progress)
      : engine_(engine),
        options_(options),
        progress_(progress),
        workload_(engine,
                  options.prompt.empty() ? random_prompt(engine.config(), options.prompt_tokens, options.seed)
                                         : options.prompt,
                  options.decode_tokens, options.seed, options.generated_routes) {}

  BenchmarkResult run() {
    ceilings_ = measure_ceilings(engine_.backend(), engine_.threads(), engine_.cancellation(),
                                 progress_of("measuring the ceilings"));
    if (!emulates()) ceilings_.read_bytes_per_second = measure_model_drives(engine_.stored(), engine_.cancellation());
    if (!emulates() && ceilings_.read_bytes_per_second == 0)
      fail("this model's experts are not on disk; run millrace setup --full, or use --full-depth");
    engine_.reopen(engine_.stored().map, make_drives(*engine_.stored().map), {.cache_bytes = 0, .read_ahead = 0});
    const Passes brief = workload_.run_briefly({});
    const Passes expected = workload_.run({.progress = progress_of("reference run")});
    std::vector<TokenId> ids;
    for (const Workload::Pass& pass : std::span(expected).first(options_.decode_tokens)) ids.push_back(pass.likeliest);
    if (options_.check_output) options_.check_output(ids);
    prompt_scale_ = scale_for(expected.front().stats, 0);
    decode_scale_ = scale_for(total_of(std::span(expected).subspan(1)), options_.prompt_tokens);

    for (const BenchmarkArm& arm : options_.arms) {
      progress_of("checking " + quote(arm.name))(0);
      maps_.push_back(map_for(arm));
      open(maps_.size() - 1);
      check(arm, workload_.run_briefly({}), brief);
    }
    std::vector<std::vector<Passes>> runs(options_.arms.size());
    for (size_t repetition = 0; repetition < options_.repetitions; ++repetition) {
      for (size_t index = 0; index < runs.size(); ++index) {
        runs[index].push_back(timed_run(index, repetition));
        check(options_.arms[index], runs[index].back(), expected);
      }
    }

    BenchmarkResult result{.ceilings = ceilings_, .ids = ids};
    for (size_t index = 0; index < runs.size(); ++index) result.arms.push_back(summarize(index, runs[index]));
    return result;
  }

 private:
  bool emulates() const { return !options_.emulated_bytes_per_second.empty(); }

  std::function<void(double)> progress_of(const std::string& activity) const {
    return [this, activity](double share_done) {
      if (progress_.step) progress_.step(activity, share_done);
    };
  }

  Floor floor_for(const PhaseStats& stats, size_t context, double drive_bytes_per_second) const {
    Ceilings ceilings = ceilings_;
    ceilings.read_bytes_per_second = drive_bytes_per_second;
    return floor_of(work_done(engine_, stats, context), ceilings);
  }

  double scale_for(const PhaseStats& uncached, size_t context) const {
    if (options_.scale || !emulates()) return options_.scale.value_or(1);
    const Floor floor = floor_for(uncached, context, sum_of(options_.emulated_bytes_per_second));
    return floor.read_seconds / (kAutoReadToCompute * floor.compute_seconds());
  }

  std::vector<double> rates_of(const BenchmarkArm& arm, double scale, bool slowed) const {
    std::vector<double> rates = options_.emulated_bytes_per_second;
    if (arm.drives > 0) rates.resize(arm.drives);
    for (double& rate : rates) rate *= scale;
    if (slowed && arm.slowed_drive) rates.at(*arm.slowed_drive) /= kSlowdown;
    return rates;
  }

  std::shared_ptr<const WeightMap> map_for(const BenchmarkArm& arm) const {
    if (!emulates()) return engine_.stored().map;
    StoredModel model = engine_.stored();
    if (!maps_.empty()) model.map = maps_.front();  // It has the checksums by now.
    return emulate_striping(model, rates_of(arm, prompt_scale_, false), arm.copies, progress_.checksums);
  }

  // Emulated drives start with no limit.
  void open(size_t index) {
    std::vector<std::unique_ptr<Drive>> drives = make_drives(*maps_[index]);
    if (emulates()) emulated_ = emulate_in_place(drives);
    engine_.reopen(maps_[index], std::move(drives), options_.arms[index].streaming);
  }

  void set_speeds(const BenchmarkArm& arm, double scale, bool slowed) const {
    const std::vector<double> rates = rates_of(arm, scale, slowed);
    for (size_t drive = 0; drive < emulated_.size(); ++drive)
      emulated_[drive]->set_speed(rates[drive], kEmulatedLatencySeconds / scale);
  }

  size_t first_reported_token(const BenchmarkArm& arm) const {
    return arm.slowed_drive ? options_.decode_tokens / 2 : 0;
  }

  Passes timed_run(size_t index, size_t repetition) {
    const BenchmarkArm& arm = options_.arms[index];
    open(index);
    set_speeds(arm, prompt_scale_, false);
    return workload_.run({[&](size_t token) { set_speeds(arm, decode_scale_, token >= first_reported_token(arm)); },
                          progress_of(fmt::format("timing {}, repetition {} of {}", quote(arm.name), repetition + 1,
                                                  options_.repetitions))});
  }

  static void check(const BenchmarkArm& arm, const Passes& passes, const Passes& expected) {
    for (size_t index = 0; index < passes.size(); ++index) {
      if (passes[index].logits_checksum == expected[index].logits_checksum) continue;
      fail(
          "arm {} gave other logits than plain reads, so it is not timed; check the memory and the drives, or report "
          "this",
          quote(arm.name));
    }
  }

  ArmResult summarize(size_t index, const std::vector<Passes>& runs) const {
    const BenchmarkArm& arm = options_.arms[index];
    const auto phase = [&](size_t first, size_t count, double scale, bool slowed) {
      PhaseResult result{.scale = scale,
                         .drive_bytes_per_second =
                             emulates() ? sum_of(rates_of(arm, scale, slowed)) : ceilings_.read_bytes_per_second};
      std::vector<PhaseStats> totals;
      for (const Passes& passes : runs)
        result.seconds.push_back(totals.emplace_back(total_of(std::span(passes).subspan(first, count))).seconds);
      std::sort(totals.begin(), totals.end(),
                [](const auto& left, const auto& right) { return left.seconds < right.seconds; });
      result.stats = totals[totals.size() / 2];
      result.floor =
          floor_for(result.stats, first == 0 ? 0 : options_.prompt_tokens + first - 1, result.drive_bytes_per_second);
      return result;
    };
    const size_t skipped = first_reported_token(arm);
    return {maps_[index]->drives(), phase(0, 1, prompt_scale_, false),
            phase(1 + skipped, options_.decode_tokens - skipped, decode_scale_, true)};
  }

  Engine& engine_;
  const BenchmarkOptions& options_;
  const BenchmarkProgress& progress_;
  Workload workload_;
  Ceilings ceilings_;
  double prompt_scale_ = 1;
  double decode_scale_ = 1;
  std::vector<std::shared_ptr<const WeightMap>> maps_;  // One for each arm.
  std::vector<EmulatedDrive*> emulated_;                // The engine owns them.
};

}  // namespace

BenchmarkResult run_benchmark(Engine& engine, const BenchmarkOptions& options, const BenchmarkProgress& progress) {
  if (engine.config().routed_layers() == 0) fail("this model has no routed experts to read; benchmark one that has");
  return Benchmark(engine, options, progress).run();
}

}  // namespace millrace
