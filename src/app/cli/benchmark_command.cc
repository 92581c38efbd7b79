// millrace benchmark.

#include <fmt/ranges.h>
#include <limits>
#include <utility>

#include "app/cli/benchmark_report.h"
#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/group_session.h"
#include "app/cli/prompt_input.h"
#include "app/terminal/console.h"
#include "measure/group_model.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxTokens = 1'000'000;
constexpr uint64_t kMaxWarmUpTokens = 100'000;
constexpr uint64_t kMaxRepetitions = 1000;

std::string case_names() {
  std::vector<std::string> names;
  for (const FullDepthCase& settings : full_depth_cases()) names.push_back(settings.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

FullDepthCase case_named(std::string_view name) {
  for (const FullDepthCase& settings : full_depth_cases()) {
    if (settings.name == name) return settings;
  }
  fail("{} is not one of {}", quote(name), case_names());
}

class BenchmarkCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    declare_engine_options(options, engine_);
    declare_host_seconds(options);

    options.text("--prompt", "TEXT", prompt_.text, "Time this prompt in place of a random one");
    options.flag("--chat", is_chat_, "Send the prompt as a user's message");
    options.text("--expect-text", "TEXT", benchmark_.expected.text, "Time nothing unless the output is this text");
    options.option("--expect-token-ids", "1,2,3", "Time nothing unless the output is these ids",
                   [this](const std::string& list) { benchmark_.expected.ids = parse_ids(list); });
    options.whole("--prompt-tokens", prompt_tokens_, 1, kMaxTokens, "Length of the random prompt (default: 128)");
    options.whole("--max-new", decode_tokens_, 1, kMaxTokens, "Decode passes to time (default: 16)");
    options.whole("--reps", repetitions_, 1, kMaxRepetitions, "Timed runs of each arm (default: 3)");
    options.whole("--seed", benchmark_.seed, 0, std::numeric_limits<uint64_t>::max(),
                  "Chooses the prompt and generated routes");
    options.option(
        "--arm", "KEY=VALUE,...", "An arm to compare, by cache, read-ahead, drives, copies or slow (repeatable)",
        [this](const std::string& text) { arm_texts_.push_back(text); }, Options::Count::kRepeated);
    options.option("--emulate-drives", "RATES", "Stripe over emulated drives of these GB/s, such as 13.6,7.1,7.1,5.7",
                   [this](const std::string& list) { benchmark_.emulated_bytes_per_second = parse_drive_rates(list); });
    options.option("--emulate-scale", "X", "Multiply those rates; auto makes reading take four times the compute",
                   [this](const std::string& scale) {
                     benchmark_.scale =
                         scale == "auto" ? std::nullopt : std::optional(parse_positive(scale, "auto or a factor"));
                   });
    options.option(
        "--emulate-network", "GBITS", "Under mpirun, slow each host's link to this many Gbit/s and 0.2 ms",
        [this](const std::string& rate) { benchmark_.emulated_network_bytes_per_second = parse_network_rate(rate); });
    options.flag("--generated-routes", benchmark_.generated_routes,
                 "Inject routes and predictions with the released model's locality");
    options.flag("--json", json_, "Print one JSON object in place of the text; with --full-depth, one for each case");
    declare_full_depth(options);
  }

  void check() const override {
    for (const auto& [name, given] : {std::pair("--case", !full_depth_.cases.empty()),
                                      {"--warm-up", full_depth_.warm_up_tokens.has_value()},
                                      {"--pool", pool_bytes_.has_value()},
                                      {"--link-rate", full_depth_.link_bytes_per_second.has_value()},
                                      {"--packed-scales", packs_scales_},
                                      {"--config-from", config_root_.has_value()}}) {
      if (given && !is_full_depth_) fail("{} needs --full-depth", name);
    }
    const char* expectation = benchmark_.expected.text ? "--expect-text" : "--expect-token-ids";
    if (is_chat_ && !prompt_.text) fail("--chat needs --prompt");
    if (prompt_.text && prompt_tokens_) fail("--prompt does not go with --prompt-tokens, which makes a random prompt");
    for (const auto& [name, given] : {std::pair("--prompt", prompt_.text.has_value()),
                                      {expectation, benchmark_.expected.is_given()},
                                      {"--arm", !arm_texts_.empty()},
                                      {"--reps", repetitions_.has_value()},
                                      {"--emulate-scale", benchmark_.scale != 1.0},
                                      {"--spine int8", engine_.trunk_matrices == MatrixForm::kInt8},
                                      {"--mirror", !engine_.mirrors.empty()},
                                      {"--model-root", engine_.model_root != usual_model_root(engine_.named_family)}}) {
      if (given && is_full_depth_) fail("{} does not go with --full-depth", name);
    }
    if (benchmark_.generated_routes && benchmark_.expected.is_given())
      fail("{} does not go with --generated-routes, which changes the output", expectation);
    if (benchmark_.emulated_bytes_per_second.empty() && benchmark_.scale != 1.0)
      fail("--emulate-scale needs --emulate-drives");
    parse_arms();
  }

  EngineOptions& engine_options() override { return engine_; }

  int lead() override {
    const InterruptScope interrupts;
    if (engine_.network != nullptr && (is_full_depth_ || !benchmark_.scale)) {
      fail("{} is for one host; run it without mpirun", is_full_depth_ ? "--full-depth" : "--emulate-scale auto");
    }
    if (engine_.network == nullptr && benchmark_.emulated_network_bytes_per_second)
      fail("--emulate-network needs other hosts; start it with mpirun");
    is_full_depth_ ? run_full_depth() : run_on_checkpoint();
    return 0;
  }

  // A helper has no arms. Its own options say what it emulates, and its drives count as one.
  void on_joining() override {
    const double scale = benchmark_.scale.value_or(1);
    if (const std::optional<double> rate = benchmark_.emulated_network_bytes_per_second)
      engine_.network->emulate_link(*rate * scale, kUsualNetworkLatencySeconds / scale);
    if (engine_.network->rank() == 0) return;
    engine_.streaming.cache_bytes = engine_.streaming.cache_bytes.value_or(0);
    if (benchmark_.emulated_bytes_per_second.empty()) return;
    engine_.make_drives = [this, scale](const WeightMap& map) {
      std::vector<std::unique_ptr<Drive>> drives = make_drives(map);
      for (EmulatedDrive* drive : emulate_in_place(drives))
        drive->set_speed(ratio(scale * sum_of(benchmark_.emulated_bytes_per_second), drives.size()),
                         kEmulatedLatencySeconds / scale);
      return drives;
    };
  }

  double measure_drives(uint64_t expert_bytes) override {
    const double emulated = sum_of(benchmark_.emulated_bytes_per_second) * benchmark_.scale.value_or(1);
    return emulated > 0 ? emulated : GroupCommand::measure_drives(expert_bytes);
  }

 private:
  void declare_full_depth(Options& options) {
    options.flag("--full-depth", is_full_depth_,
                 "Time a synthetic stand-in of the released model's size; it needs no files");
    options.option(
        "--case", "NAMES",
        fmt::format("With --full-depth: {} (default: those of the first seven that fit)", case_names()),
        [this](const std::string& list) {
          for (const std::string_view name : split_list(list)) full_depth_.cases.push_back(case_named(name));
        },
        Options::Count::kRepeated);
    options.whole("--warm-up", full_depth_.warm_up_tokens, 0, kMaxWarmUpTokens,
                  "With --full-depth: tokens to decode before timing");
    options.option("--pool", "SIZE",
                   "With --full-depth: distinct bytes behind the experts (default: 32GB, or less if memory is short)",
                   [this](const std::string& size) { pool_bytes_ = parse_bytes(size); });
    options.option(
        "--link-rate", "X", "With --full-depth: slow the GPU's link to this many GB/s",
        [this](const std::string& rate) { full_depth_.link_bytes_per_second = 1e9 * parse_positive(rate, "a rate"); });
    options.flag("--packed-scales", packs_scales_, "With --full-depth: read the experts with their scales packed");
    options.text("--config-from", "DIR", config_root_,
                 "With --full-depth: take all sizes from this folder's config.json");
  }

  void run_on_checkpoint() {
    benchmark_.arms = parse_arms();
    benchmark_.prompt_tokens = prompt_tokens_.value_or(benchmark_.prompt_tokens);
    benchmark_.decode_tokens = decode_tokens_.value_or(benchmark_.decode_tokens);
    benchmark_.repetitions = repetitions_.value_or(benchmark_.repetitions);
    use_text_of(engine_.model_root, prompt_.text ? std::optional(prompt_.read_text()) : std::nullopt, is_chat_,
                benchmark_);
    engine_.streaming.cache_bytes = 0;  // Each arm makes its own.
    const BenchmarkResult result =
        run_benchmark(*open_engine(engine_), benchmark_, {show_step(), byte_progress("computing checksums")});
    console().print(json_ ? benchmark_json(benchmark_, result) : benchmark_text(benchmark_, result));
  }

  // Prints each case's result as soon as it has one.
  void run_full_depth() {
    StandInOptions stand_in{.config = config_root_ ? read_config(*config_root_)
                                                   : released_config(engine_.named_family.value_or(ModelFamily::kK3)),
                            .form = engine_.trunk_matrices,
                            .packs_scales = packs_scales_,
                            .seed = benchmark_.seed};
    full_depth_.drive_bytes_per_second = benchmark_.emulated_bytes_per_second;
    full_depth_.prompt_tokens = prompt_tokens_;
    full_depth_.decode_tokens = decode_tokens_;
    std::vector<FullDepthCase> cases = choose_cases(full_depth_, engine_, stand_in.config);
    {
      const Processors processors = open_processors(engine_, interruption());
      stand_in.pool_bytes = pool_bytes_.value_or(default_pool_bytes(processors, available_memory_bytes()));
      if (full_depth_.cases.empty() && !engine_.memory_bytes && !engine_.gpu_memory_bytes)
        drop_cases_that_do_not_fit(cases, processors, stand_in, available_memory_bytes(), engine_.notice);
    }
    stand_in.room_bytes = room_beside(cases);

    FullDepthBenchmark benchmark(engine_, stand_in, interruption(),
                                 {[](const std::string& line) { console().show_status(line); }, byte_progress});
    if (!json_) console().print(full_depth_heading(benchmark));
    std::optional<std::string> inexact_case;
    for (const FullDepthCase& settings : cases) {
      const FullDepthResult result = benchmark.run(settings);
      console().print(json_ ? full_depth_json(benchmark, result) : full_depth_text(result));
      if (!result.logits_agree && !inexact_case) inexact_case = settings.name;
    }
    if (inexact_case) {
      fail(
          "case {} gave other logits for the same tokens, so its figures do not count; check the memory, or report "
          "this",
          quote(*inexact_case));
    }
  }

  static std::function<void(const std::string&, double)> show_step() {
    return [current = std::string(), time = Stopwatch()](const std::string& activity, double share_done) mutable {
      if (std::exchange(current, activity) != activity) time = {};
      console().show_status(
          fmt::format("{}: {:.0f}%, {} left", activity, 100 * share_done,
                      share_done > 0 ? format_duration(time.seconds() * (1 - share_done) / share_done) : "some time"));
    };
  }

  std::vector<BenchmarkArm> parse_arms() const {
    // A short run would flatter a cache, so there is none unless one is asked for.
    const BenchmarkArm plain{"default", {engine_.streaming.cache_bytes.value_or(0), engine_.streaming.read_ahead}};
    std::vector<BenchmarkArm> arms;
    for (const std::string& text : arm_texts_) {
      BenchmarkArm& arm = arms.emplace_back(plain);
      arm.name = text;
      if (text == plain.name) continue;
      for (const std::string_view setting : split_list(text)) apply(setting, arm);
      const size_t drives = arm.drives > 0 ? arm.drives : benchmark_.emulated_bytes_per_second.size();
      if (arm.copies > std::max<size_t>(drives, 1) || arm.slowed_drive >= drives)
        fail("--arm {} needs more drives than it has", quote(text));
    }
    return arms.empty() ? std::vector{plain} : arms;
  }

  void apply(std::string_view setting, BenchmarkArm& arm) const {
    const std::string_view key = setting.substr(0, setting.find('='));
    const std::string_view value = setting.substr(std::min(setting.size(), key.size() + 1));
    const auto drive_number = [&] {
      const size_t drives = benchmark_.emulated_bytes_per_second.size();
      if (drives == 0) fail("--arm {} needs --emulate-drives", quote(setting));
      const uint64_t number = parse_whole(value).value_or(0);
      if (number < 1 || number > drives) fail("--arm {} needs a number from 1 to {}", quote(setting), drives);
      return number;
    };
    if (key == "cache") {
      arm.streaming.cache_bytes = parse_bytes(value);
    } else if (key == "read-ahead") {
      arm.streaming.read_ahead = parse_read_ahead(value);
    } else if (key == "drives") {
      arm.drives = drive_number();
    } else if (key == "copies") {
      arm.copies = drive_number();
    } else if (key == "slow") {
      arm.slowed_drive = drive_number() - 1;
    } else {
      fail("--arm knows cache, read-ahead, drives, copies and slow, but not {}", quote(key));
    }
  }

  EngineOptions engine_;

  BenchmarkOptions benchmark_;
  PromptInput prompt_;
  bool is_chat_ = false;
  std::optional<size_t> prompt_tokens_;
  std::optional<size_t> decode_tokens_;
  std::optional<size_t> repetitions_;
  std::vector<std::string> arm_texts_;
  bool json_ = false;

  bool is_full_depth_ = false;
  bool packs_scales_ = false;
  FullDepthChoice full_depth_;
  std::optional<uint64_t> pool_bytes_;
  std::optional<std::filesystem::path> config_root_;
};

}  // namespace

std::unique_ptr<Command> make_benchmark_command() { return std::make_unique<BenchmarkCommand>(); }

}  // namespace millrace
