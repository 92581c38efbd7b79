#include "measure/benchmark.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "engine/text/reply_parser.h"
#include "measure/drive_rate.h"
#include "measure/emulation/emulated_drive.h"
#include "measure/floor.h"
#include "measure/prediction.h"
#include "measure/synth/synth.h"
#include "measure/workload.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

constexpr double kSlowdown = 4;

using Passes = std::vector<Workload::Pass>;

bool all_experts_are_checked(const StoredModel& model) {
  for (const std::vector<ShardRange>& layer : model.catalogue.experts) {
    for (const ShardRange& expert : layer) {
      for (const Extent& extent : model.map->extents_of(expert)) {
        if (!extent.checksum && !extent.witness) return false;
      }
    }
  }
  return true;
}

// Decoding goes on past a stop token, so that every run does the same work, but the output ends there.
void check_output(const ExpectedOutput& expected, std::vector<TokenId> stop_tokens, std::vector<TokenId> ids) {
  constexpr const char* kRemedy = "check --prompt, --max-new and --spine, and compare with millrace run --json";
  if (expected.tokenizer)
    std::ranges::copy(stop_tokens_of(*expected.tokenizer, expected.is_chat), std::back_inserter(stop_tokens));
  const auto stop = std::ranges::find_first_of(ids, stop_tokens);
  const std::vector<TokenId> spoken(ids.begin(), stop);
  if (stop != ids.end()) ids.erase(stop + 1, ids.end());
  if (expected.ids && ids != *expected.ids) {
    fail("the output is the ids {}, not the expected {}, so no arm is valid; {}",
         quote(fmt::format("{}", fmt::join(ids, ","))), quote(fmt::format("{}", fmt::join(*expected.ids, ","))),
         kRemedy);
  }
  if (!expected.text) return;
  const auto text_of = [&](const ChatRequest* chat) {
    ReplyText text(expected.tokenizer.get(), chat);
    for (const TokenId id : spoken) text.push(id);
    text.finish();
    return text.message().content;
  };
  // A short chat never gets as far as its answer, so all that was generated counts too.
  const ChatRequest chat;
  const std::string whole = text_of(nullptr);
  const std::string answer = expected.is_chat ? text_of(&chat) : "";
  if (whole != *expected.text && (answer.empty() || answer != *expected.text)) {
    fail("the output is {}, not the expected {}, so no arm is valid; {}", quote(answer.empty() ? whole : answer),
         quote(*expected.text), kRemedy);
  }
}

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
    const std::string description = engine_.compute_description();
    ceilings_ = measure_ceilings(engine_.processors(), engine_.cancellation(), progress_of("measuring the ceilings"));
    if (!emulates()) ceilings_.read_bytes_per_second = measure_model_drives(engine_.stored(), engine_.cancellation());
    if (!emulates() && ceilings_.read_bytes_per_second == 0 && engine_.hosts() != nullptr)
      ceilings_.read_bytes_per_second = measure_drive_rate(engine_.model_root(), engine_.cancellation());
    if (!emulates() && ceilings_.read_bytes_per_second == 0)
      fail("this model's experts are not on disk; run millrace setup --full, or use --full-depth");
    HostGroup* hosts = engine_.hosts();
    if (hosts != nullptr)
      helpers_bytes_per_second_ =
          sum_of(measure_helpers_drives(hosts->network(), engine_.config(), engine_.cancellation()));
    if (hosts != nullptr) hosts->works_alone = !engine_.stored().downloads;
    engine_.reopen(engine_.stored().map, make_drives(*engine_.stored().map), {.cache_bytes = 0, .read_ahead = 0});
    const Passes brief = workload_.run_briefly({});
    const Passes expected = workload_.run({.progress = progress_of("reference run")});
    if (hosts != nullptr) hosts->works_alone = false;
    std::vector<TokenId> ids;
    for (const Workload::Pass& pass : std::span(expected).first(options_.decode_tokens)) ids.push_back(pass.likeliest);
    check_output(options_.expected, engine_.config().stop_tokens, ids);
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

    BenchmarkResult result{.engine = description,
                           .has_random_weights = is_synthetic(engine_.model_root()),
                           .reads_are_checked = emulates() || all_experts_are_checked(engine_.stored()),
                           .trunk_form = trunk_form(engine_.stored().catalogue),
                           .ceilings = ceilings_,
                           .ids = ids};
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
                             helpers_bytes_per_second_ +
                             (emulates() ? sum_of(rates_of(arm, scale, slowed)) : ceilings_.read_bytes_per_second)};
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
  double helpers_bytes_per_second_ = 0;
  double prompt_scale_ = 1;
  double decode_scale_ = 1;
  std::vector<std::shared_ptr<const WeightMap>> maps_;  // One for each arm.
  std::vector<EmulatedDrive*> emulated_;                // The engine owns them.
};

}  // namespace

void use_text_of(const std::filesystem::path& model_root, const std::optional<std::string>& prompt, bool is_chat,
                 BenchmarkOptions& options) {
  if (!prompt && !options.expected.text) return;
  const ModelConfig config = read_installed_config(model_root);
  const auto tokenizer = std::make_shared<const Tokenizer>(Tokenizer::load(metadata_folder(model_root)));
  options.expected.tokenizer = tokenizer;
  options.expected.is_chat = is_chat;
  if (!prompt) return;
  if (prompt->empty()) fail("the prompt is empty; give the text to continue");
  options.prompt = is_chat ? encode_chat(*tokenizer, {.messages = {{.role = Role::kUser, .content = *prompt}}})
                           : tokenizer->encode(*prompt, false);
  options.prompt_tokens = options.prompt.size();
  check_prompt(config, options.prompt);
}

BenchmarkResult run_benchmark(Engine& engine, const BenchmarkOptions& options, const BenchmarkProgress& progress) {
  if (engine.config().routed_layers() == 0) fail("this model has no routed experts to read; benchmark one that has");
  return Benchmark(engine, options, progress).run();
}

}  // namespace millrace
