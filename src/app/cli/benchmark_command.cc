#include <algorithm>
#include <limits>
#include <utility>

#include "app/cli/benchmark_prompt.h"
#include "app/cli/benchmark_report.h"
#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/full_depth_command.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "base/parsing.h"
#include "measure/synth/synth.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxTokens = 1'000'000;
constexpr uint64_t kMaxRepetitions = 1000;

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

class BenchmarkCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_engine_options(options, engine_);
    default_model_root_ = engine_.model_root;
    prompt_.declare(options);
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
    options.flag("--generated-routes", benchmark_.generated_routes,
                 "Inject routes and predictions with the released model's locality");
    options.flag("--json", json_, "Print one JSON object in place of the text; with --full-depth, one for each case");
    full_depth_.declare(options);
  }

  void check() const override {
    full_depth_.check();
    prompt_.check(full_depth_.is_chosen(), prompt_tokens_.has_value(), benchmark_.generated_routes);
    for (const auto& [name, given] : {std::pair("--arm", !arm_texts_.empty()),
                                      {"--reps", repetitions_.has_value()},
                                      {"--emulate-scale", benchmark_.scale != 1.0},
                                      {"--spine int8", engine_.trunk_matrices == MatrixForm::kInt8},
                                      {"--mirror", !engine_.mirrors.empty()},
                                      {"--model-root", engine_.model_root != default_model_root_}}) {
      if (given && full_depth_.is_chosen()) fail("{} does not go with --full-depth", name);
    }
    if (benchmark_.emulated_bytes_per_second.empty() && benchmark_.scale != 1.0)
      fail("--emulate-scale needs --emulate-drives");
    parse_arms();
  }

  int run() override {
    const InterruptScope interrupts;
    if (full_depth_.is_chosen()) {
      full_depth_.run({engine_, benchmark_.seed, benchmark_.emulated_bytes_per_second, prompt_tokens_, decode_tokens_},
                      json_);
      return 0;
    }
    benchmark_.arms = parse_arms();
    benchmark_.prompt_tokens = prompt_tokens_.value_or(benchmark_.prompt_tokens);
    benchmark_.decode_tokens = decode_tokens_.value_or(benchmark_.decode_tokens);
    benchmark_.repetitions = repetitions_.value_or(benchmark_.repetitions);
    prompt_.apply(engine_.model_root, benchmark_);
    engine_.streaming.cache_bytes = 0;  // Each arm makes its own.
    const std::unique_ptr<Engine> engine = open_engine(engine_);
    const std::string model = engine->compute_description();
    const BenchmarkResult result =
        run_benchmark(*engine, benchmark_, {show_step(), byte_progress("computing checksums")});
    const bool checked = !benchmark_.emulated_bytes_per_second.empty() || all_experts_are_checked(engine->stored());
    const BenchmarkReport report{
        model, is_synthetic(engine_.model_root), checked, trunk_form(engine->stored().catalogue), benchmark_, result};
    console().print(json_ ? report.json() : report.text());
    return 0;
  }

 private:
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
  std::filesystem::path default_model_root_;
  BenchmarkOptions benchmark_;
  BenchmarkPrompt prompt_;
  std::optional<size_t> prompt_tokens_;
  std::optional<size_t> decode_tokens_;
  std::optional<size_t> repetitions_;
  FullDepthCommand full_depth_;
  std::vector<std::string> arm_texts_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_benchmark_command() { return std::make_unique<BenchmarkCommand>(); }

}  // namespace millrace
