#include "app/cli/benchmark_command.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "app/cli/command_line.h"
#include "app/cli/console.h"
#include "app/cli/full_depth_command.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "app/cli/prompt_input.h"
#include "app/cli/reply_printer.h"
#include "app/cli/stats_report.h"
#include "base/units.h"
#include "engine/text/chat_format.h"
#include "measure/synth/synth.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"
#include "storage/reading/packed_model.h"

namespace millrace {

// A benchmark's own prompt, and the output that it must give. Both mean what they do to `run`.
class BenchmarkPrompt {
 public:
  void declare(Options& options);
  void check(bool full_depth, bool random_prompt, bool generated_routes) const;

  // Sets the prompt and the check of the output, which refers to this object. Needs no engine.
  void apply(const std::filesystem::path& model_root, BenchmarkOptions& benchmark);

 private:
  bool expects_output() const { return expected_text_ || expected_ids_; }
  std::vector<TokenId> encode(const Tokenizer& tokenizer);
  void check_output(std::vector<TokenId> ids) const;
  std::string text_of(std::span<const TokenId> ids, const ChatRequest* chat) const;

  PromptInput prompt_;
  bool is_chat_ = false;
  std::optional<std::string> expected_text_;
  std::optional<std::vector<TokenId>> expected_ids_;

  std::optional<Tokenizer> tokenizer_;
  ChatRequest chat_;
  std::vector<TokenId> stop_tokens_;
};

void BenchmarkPrompt::declare(Options& options) {
  options.text("--prompt", "TEXT", prompt_.text, "Time this prompt in place of a random one");
  options.flag("--chat", is_chat_, "Send the prompt as a user's message");
  options.text("--expect-text", "TEXT", expected_text_, "Time nothing unless the output is this text");
  options.option("--expect-token-ids", "1,2,3", "Time nothing unless the output is these ids",
                 [this](const std::string& list) { expected_ids_ = parse_ids(list); });
}

void BenchmarkPrompt::check(bool full_depth, bool random_prompt, bool generated_routes) const {
  const char* expectation = expected_text_ ? "--expect-text" : "--expect-token-ids";
  if (is_chat_ && !prompt_.text) fail("--chat needs --prompt");
  if (prompt_.text && random_prompt) fail("--prompt does not go with --prompt-tokens, which makes a random prompt");
  if (full_depth && (prompt_.text || expects_output())) {
    fail("{} does not go with --full-depth", prompt_.text ? "--prompt" : expectation);
  }
  if (generated_routes && expects_output()) {
    fail("{} does not go with --generated-routes, which changes the output", expectation);
  }
}

void BenchmarkPrompt::apply(const std::filesystem::path& model_root, BenchmarkOptions& benchmark) {
  if (!prompt_.text && !expects_output()) return;
  const ModelConfig config = read_installed_config(model_root);
  stop_tokens_ = config.stop_tokens;
  if (prompt_.text || expected_text_) {
    const Tokenizer& tokenizer = tokenizer_.emplace(Tokenizer::load(metadata_folder(model_root)));
    std::ranges::copy(stop_tokens_of(tokenizer, is_chat_ && prompt_.text), std::back_inserter(stop_tokens_));
    if (prompt_.text) {
      benchmark.prompt = encode(tokenizer);
      benchmark.prompt_tokens = benchmark.prompt.size();
      check_prompt(config, benchmark.prompt);
    }
  }
  if (expects_output()) benchmark.check_output = [this](const std::vector<TokenId>& ids) { check_output(ids); };
}

std::vector<TokenId> BenchmarkPrompt::encode(const Tokenizer& tokenizer) {
  const std::string text = prompt_.read_text();
  if (text.empty()) fail("the prompt is empty; give the text to continue");
  if (!is_chat_) return tokenizer.encode(text, false);
  chat_.messages.push_back({.role = Role::kUser, .content = text});
  return encode_chat(tokenizer, chat_);
}

void BenchmarkPrompt::check_output(std::vector<TokenId> ids) const {
  constexpr const char* kRemedy = "check --prompt, --max-new and --spine, and compare with millrace run --json";
  // Decoding goes on past a stop token, so that every run does the same work, but the output ends there.
  const auto stop = std::ranges::find_first_of(ids, stop_tokens_);
  const std::vector<TokenId> spoken(ids.begin(), stop);
  if (stop != ids.end()) ids.erase(stop + 1, ids.end());
  if (expected_ids_ && ids != *expected_ids_) {
    fail("the output is the ids {}, not the expected {}, so no arm is valid; {}",
         quote(fmt::format("{}", fmt::join(ids, ","))), quote(fmt::format("{}", fmt::join(*expected_ids_, ","))),
         kRemedy);
  }
  if (!expected_text_) return;
  // A short chat never gets as far as its answer, so all that was generated counts too.
  const std::string whole = text_of(spoken, nullptr);
  const std::string answer = is_chat_ ? text_of(spoken, &chat_) : "";
  if (whole != *expected_text_ && (answer.empty() || answer != *expected_text_)) {
    fail("the output is {}, not the expected {}, so no arm is valid; {}", quote(answer.empty() ? whole : answer),
         quote(*expected_text_), kRemedy);
  }
}

std::string BenchmarkPrompt::text_of(std::span<const TokenId> ids, const ChatRequest* chat) const {
  ReplyPrinter printer(tokenizer_ ? &*tokenizer_ : nullptr, chat, /*silent=*/true);
  for (const TokenId id : ids) printer.push(id);
  printer.finish();
  return printer.message().content;
}

namespace {

double share_of_drives(const PhaseResult& phase) {
  return ratio(phase.useful_bytes_per_second(), phase.drive_bytes_per_second);
}

}  // namespace

std::string ceilings_text(const Ceilings& ceilings) {
  return fmt::format("ceilings: memory {}, {:.0f} GFLOP/s{}\n", format_rate(ceilings.memory_bytes_per_second),
                     ceilings.operations_per_second / 1e9,
                     ceilings.link_bytes_per_second > 0 ? ", link " + format_rate(ceilings.link_bytes_per_second) : "");
}

std::string result_text(std::string_view name, const PhaseResult& phase, std::span<const DriveInfo> drives,
                        bool emulated) {
  const PhaseStats& stats = phase.stats;
  std::string text = fmt::format(
      "  {}: {} tokens in {}, {:.2f} tokens/s; {:.1f}% of the floor (reads {}, {}compute {})\n", name, stats.rows,
      format_duration(stats.seconds), ratio(stats.rows, stats.seconds), 100 * phase.share_of_floor(),
      format_duration(phase.floor.read_seconds),
      phase.floor.link_seconds > 0 ? fmt::format("link {}, ", format_duration(phase.floor.link_seconds)) : "",
      format_duration(phase.floor.compute_seconds()));
  text +=
      fmt::format("    useful bytes: {}, {:.1f}% of the drives' {}{}\n", format_rate(phase.useful_bytes_per_second()),
                  100 * share_of_drives(phase), format_rate(phase.drive_bytes_per_second),
                  emulated ? fmt::format(" (emulated, at scale {:.3g})", phase.scale) : "");
  for (const std::string& line : phase_lines(stats, drives)) text += "    " + line + "\n";
  return text;
}

nlohmann::ordered_json result_json(const PhaseResult& phase, std::span<const DriveInfo> drives) {
  nlohmann::ordered_json value = {{"tokens_per_second", ratio(phase.stats.rows, phase.stats.seconds)},
                                  {"share_of_floor", phase.share_of_floor()},
                                  {"floor_read_seconds", phase.floor.read_seconds},
                                  {"floor_link_seconds", phase.floor.link_seconds},
                                  {"floor_memory_seconds", phase.floor.memory_seconds},
                                  {"floor_arithmetic_seconds", phase.floor.arithmetic_seconds},
                                  {"floor_compute_seconds", phase.floor.compute_seconds()},
                                  {"useful_bytes_per_second", phase.useful_bytes_per_second()},
                                  {"drive_bytes_per_second", phase.drive_bytes_per_second},
                                  {"share_of_drives", share_of_drives(phase)},
                                  {"scale", phase.scale},
                                  {"repetition_seconds", phase.seconds}};
  value.update(phase_json(phase.stats, drives));
  return value;
}

std::string BenchmarkReport::text() const {
  const bool emulated = !options.emulated_bytes_per_second.empty();
  std::vector<std::string> rates;
  rates.reserve(options.emulated_bytes_per_second.size());
  for (const double rate : options.emulated_bytes_per_second) rates.push_back(format_rate(rate));
  std::string text = fmt::format("model: {}\nweights: {}\n", model,
                                 synthetic ? "SYNTHETIC (random), not the released model" : "the checkpoint's own");
  text +=
      fmt::format("drives: {}; reads {}\n", emulated ? fmt::format("EMULATED at {}", fmt::join(rates, ", ")) : "real",
                  checked ? "checked" : "unchecked");
  text +=
      fmt::format("routes: {}\n", options.generated_routes
                                      ? "INJECTED, with their predictions, from a generator fitted to published figures"
                                      : "the model's own");
  text += ceilings_text(result.ceilings);
  text += fmt::format("Every run gave the logits of plain reads{}. Times are the median of {}.\n",
                      options.check_output ? ", and the expected output" : "", options.repetitions);
  for (size_t index = 0; index < result.arms.size(); ++index) {
    const ArmResult& arm = result.arms[index];
    text +=
        fmt::format("\narm {}\n", options.arms[index].name) + result_text("prompt", arm.prompt, arm.drives, emulated);
    text += result_text(options.arms[index].slowed_drive ? "decode after the slowdown" : "decode", arm.decode,
                        arm.drives, emulated);
  }
  return text;
}

std::string BenchmarkReport::json() const {
  auto arms = nlohmann::ordered_json::array();
  for (size_t index = 0; index < result.arms.size(); ++index) {
    const ArmResult& arm = result.arms[index];
    arms.push_back({{"name", options.arms[index].name},
                    {"prompt", result_json(arm.prompt, arm.drives)},
                    {"decode", result_json(arm.decode, arm.drives)}});
  }
  nlohmann::ordered_json report = {{"model", model},
                                   {"synthetic_weights", synthetic},
                                   {"emulated_drives", options.emulated_bytes_per_second},
                                   {"injected_routes", options.generated_routes},
                                   {"reads_checked", checked},
                                   {"memory_bytes_per_second", result.ceilings.memory_bytes_per_second},
                                   {"operations_per_second", result.ceilings.operations_per_second},
                                   {"link_bytes_per_second", result.ceilings.link_bytes_per_second},
                                   {"ids", result.ids},
                                   {"arms", arms}};
  if (trunk_matrices != MatrixForm::kShipped) report.update(trunk_form_json(trunk_matrices));
  return json_line(report);
}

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
