// A timing model of the experts' way to a GPU. The model, the caches and the scheduler are the real ones, on 93 layers
// of 896 small experts. The drives and the link are slowed so that one takes as long as a released expert would.
#include <fmt/core.h>

#include <numeric>

#include "checkpoint/layout.h"
#include "checkpoint/synth.h"
#include "measure/benchmark.h"
#include "measure/route_table.h"
#include "measure/stand_in.h"
#include "model/model.h"
#include "storage/emulated_drive.h"
#include "storage/emulated_striping.h"
#include "targets.h"
#include "timed_gpu.h"

namespace millrace {
namespace {

constexpr double kLinkBytesPerSecond = 50e9;
constexpr size_t kGpuBuffers = 52;
// Time passes this much slower, so that two cores can play four drives.
constexpr double kSlowness = 3;

struct Case {
  std::string name;
  std::vector<double> drive_bytes_per_second;
  StreamOptions streaming;
  size_t layers = released_config().layers();
  size_t rows = 1;
  size_t warm_up_passes = 0;
  size_t passes = 1;
};

struct Unobserved final : PassObserver {
  void on_logits(size_t /*share*/, size_t /*position*/, std::span<const float> /*logits*/) override {}
};

ModelConfig small_config(size_t layers) {
  ModelConfig config = resized_config(released_config(), layers, released_config().moe.experts, kMinTokenizerVocabSize);
  config.hidden_width = config.dense_inner_width = 32;
  config.kda.heads = config.mla.heads = 1;
  config.mla.query_rank = config.mla.latent_width = 32;
  config.moe.latent_width = 256;  // An expert then has 16 extents of a page.
  config.moe.inner_width = 160;
  return config;
}

class TimingModel {
 public:
  explicit TimingModel(const Case& settings)
      : case_(settings),
        stand_in_(make_stand_in(
            {.config = small_config(settings.layers), .form = MatrixForm::kShipped, .pool_bytes = 4 * kMiB})),
        map_(emulate_striping(stand_in_.model, settings.drive_bytes_per_second, 1, {})),
        store_(stand_in_.model, map_, make_emulated_drives(), Cancellation::never(), {}, settings.streaming,
               UsageCounts(config())),
        model_(config(), stand_in_.model.catalogue, store_, gpu_),
        sequence_(model_.new_sequence()) {
    model_.experts().pin_buffers({});
  }

  // With a GPU that takes no time, all that is left is the host's.
  void report_bookkeeping() {
    std::vector<uint32_t> experts(config().moe.experts_per_token);
    std::iota(experts.begin(), experts.end(), 0);
    const auto routes = [&](size_t /*layer*/, size_t /*position*/) { return experts; };
    model_.inject_routes({routes, routes});
    run(case_.warm_up_passes);
    const double seconds = run(case_.passes) / static_cast<double>(case_.passes * case_.layers);
    fmt::print("{}: {:.1f} us of the host's time for a layer, without its launches\n", case_.name, seconds * 1e6);
  }

  void report_speed() {
    ThreadPool pool(1);
    model_.inject_routes(tabulate_routes(config(), 1, 0, (case_.warm_up_passes + case_.passes) * case_.rows, pool));
    // Read-ahead learns the pace in the last pass of the warm-up.
    const size_t paced_passes = std::min<size_t>(1, case_.warm_up_passes);
    run(case_.warm_up_passes - paced_passes);
    set_speeds();
    run(paced_passes);
    const ReadCounters before = store_.experts.counters();
    const double seconds = run(case_.passes) / kSlowness;
    print(seconds, store_.experts.counters() - before);
  }

 private:
  const ModelConfig& config() const { return stand_in_.model.config; }
  double expert_bytes() const { return static_cast<double>(expert_layout(config().moe).size_bytes); }
  static double released_bytes() { return static_cast<double>(expert_layout(released_config().moe).size_bytes); }

  std::vector<std::unique_ptr<Drive>> make_emulated_drives() {
    std::vector<std::unique_ptr<Drive>> drives = stand_in_.make_drives(*map_);
    drives_ = emulate_in_place(drives);
    return drives;
  }

  // A layer's kernels take about 0.4 ms for one row, and 0.26 s for 8,192.
  void set_speeds() {
    gpu_.times = {.call_seconds = kSlowness * 4e-6,
                  .operation_seconds = kSlowness * 8e-6,
                  .attention_seconds_per_row = kSlowness * 20e-6,
                  .expert_seconds = kSlowness * 5e-6,
                  .expert_seconds_per_row = kSlowness * 0.7e-6,
                  .copy_seconds_per_byte = kSlowness * released_bytes() / expert_bytes() / kLinkBytesPerSecond};
    const auto read_bytes = static_cast<double>(round_up(expert_layout(config().moe).size_bytes, kPageBytes));
    for (size_t drive = 0; drive < drives_.size(); ++drive) {
      drives_[drive]->set_speed(case_.drive_bytes_per_second[drive] * read_bytes / released_bytes() / kSlowness,
                                kSlowness * kEmulatedLatencySeconds);
    }
  }

  double run(size_t passes) {
    const std::vector<TokenId> tokens(case_.rows);
    const PassShare share{&sequence_, tokens};
    Unobserved observer;
    const Stopwatch time;
    for (size_t pass = 0; pass < passes; ++pass) model_.forward({&share, 1}, observer);
    return time.seconds();
  }

  void print(double seconds, const ReadCounters& reads) const {
    const std::vector<double>& rates = case_.drive_bytes_per_second;
    const auto experts_in = [&](uint64_t bytes) { return static_cast<double>(bytes) / expert_bytes(); };
    const auto share_of_time = [&](uint64_t bytes, double rate) {
      return 100 * experts_in(bytes) * released_bytes() / rate / seconds;
    };
    const auto layers = static_cast<double>(case_.passes * (case_.layers - config().dense_layers));
    const double pass_seconds =
        seconds / layers * static_cast<double>(released_config().layers() - config().dense_layers);
    fmt::print("{}: {}; needed bytes fill {:.1f}% of the drives' time and {:.1f}% of the link's\n", case_.name,
               case_.rows == 1 ? fmt::format("{:.2f} tokens/s", 1 / pass_seconds)
                               : fmt::format("{:.1f} s at full depth", pass_seconds),
               share_of_time(reads.expert_bytes_read, std::accumulate(rates.begin(), rates.end(), 0.0)),
               share_of_time(reads.expert_bytes_uploaded, kLinkBytesPerSecond));
    fmt::print(
        "    hits {:.1f}%, on the GPU {:.1f}%; experts a layer: {:.2f} read in vain, {:.2f} uploaded early, {:.2f} "
        "uploaded in vain, {:.2f} handed down\n",
        100 * reads.hit_rate(), 100 * ratio(reads.gpu_cache_hits, reads.experts_needed),
        experts_in(reads.bytes_read_in_vain) / layers, experts_in(reads.bytes_uploaded_early) / layers,
        experts_in(reads.bytes_uploaded_in_vain) / layers, experts_in(reads.expert_bytes_downloaded) / layers);
    std::fflush(stdout);
  }

  Case case_;
  StandIn stand_in_;
  std::shared_ptr<const WeightMap> map_;
  std::vector<EmulatedDrive*> drives_;
  TimedGpu gpu_;
  WeightStore store_;
  Model model_;
  Sequence sequence_;
};

StreamOptions memory(size_t buffers, uint64_t host_cache_bytes, uint64_t gpu_cache_bytes) {
  const uint64_t expert_bytes = expert_layout(released_config().moe).size_bytes;
  return {.buffers = buffers,
          .cache_slots = host_cache_bytes / expert_bytes,
          .gpu_buffers = kGpuBuffers,
          .gpu_cache_slots = gpu_cache_bytes / expert_bytes};
}

}  // namespace

void report_relay_targets() {
  constexpr uint64_t kGB = 1'000'000'000;
  constexpr size_t kPromptLayers = 7;
  const std::vector<double> four_ssds = {13.6e9, 7.1e9, 7.1e9, 5.7e9};
  const StreamOptions uncached = memory(916, 0, 0);
  fmt::print("A timing model, not a GPU: emulated drives, a link of {}, and generated routes.\n",
             format_rate(kLinkBytesPerSecond));
  TimingModel({.name = "Every expert on the GPU",
               .drive_bytes_per_second = four_ssds,
               .streaming = memory(52, 8 * kGB, 48 * kGB),
               .warm_up_passes = 2,
               .passes = 200})
      .report_bookkeeping();
  const std::vector<Case> cases = {{.name = "No cache",
                                    .drive_bytes_per_second = four_ssds,
                                    .streaming = uncached,
                                    .warm_up_passes = 8,
                                    .passes = 2},
                                   {.name = "8 GB of cache on the GPU, 65 GiB on the host",
                                    .drive_bytes_per_second = {9e9, 9e9, 9e9, 9e9},
                                    .streaming = memory(52, 65 * kGiB, 8 * kGB),
                                    .warm_up_passes = 32,
                                    .passes = 8},
                                   {.name = "512 rows",
                                    .drive_bytes_per_second = four_ssds,
                                    .streaming = uncached,
                                    .layers = kPromptLayers,
                                    .rows = 512},
                                   {.name = "8,192 rows",
                                    .drive_bytes_per_second = four_ssds,
                                    .streaming = uncached,
                                    .layers = kPromptLayers,
                                    .rows = 8192}};
  for (const Case& settings : cases) TimingModel(settings).report_speed();
}

}  // namespace millrace
