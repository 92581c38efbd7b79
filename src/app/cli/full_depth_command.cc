#include "app/cli/full_depth_command.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

#include "app/cli/benchmark_command.h"
#include "app/cli/console.h"
#include "app/cli/interrupt.h"
#include "app/cli/stats_report.h"
#include "storage/reading/packed_model.h"

namespace millrace {

// Each of these says that it is of a synthetic stand-in, since any one may be quoted alone.

std::string full_depth_heading(const FullDepthBenchmark& benchmark);
std::string full_depth_text(const FullDepthResult& result);
// One line, which has the heading's facts too.
std::string full_depth_json(const FullDepthBenchmark& benchmark, const FullDepthResult& result);

namespace {

using Report = nlohmann::ordered_json;

constexpr std::string_view kLabel = "SYNTHETIC STAND-IN, not the released model";

bool is_full_size(const StandIn& stand_in) {
  return stand_in.model.config == released_config() && stand_in.pool_bytes() >= kDefaultPoolBytes;
}

bool is_standard(const FullDepthCase& settings) {
  const std::vector<FullDepthCase> cases = full_depth_cases();
  return std::find(cases.begin(), cases.end(), settings) != cases.end();
}

size_t logical_experts(const ModelConfig& config) { return config.routed_layers() * config.moe.experts; }

double total_of(const FullDepthResult& result, double LayerSeconds::*part) {
  double total = 0;
  for (const LayerSeconds& layer : result.layers) total += layer.*part;
  return total;
}

// Microseconds keep the line short.
Report by_layer(const FullDepthResult& result, double LayerSeconds::*part) {
  Report list = Report::array();
  for (const LayerSeconds& layer : result.layers) list.push_back(std::llround(layer.*part * 1e6));
  return list;
}

Report stand_in_json(const StandIn& stand_in) {
  const ModelConfig& config = stand_in.model.config;
  return {{"full_size", is_full_size(stand_in)},
          {"layers", config.layers()},
          {"spine", name_of(trunk_form(stand_in.model.catalogue))},
          {"trunk_bytes", multiplied_trunk_bytes(stand_in.model.catalogue)},
          {"experts", logical_experts(config)},
          {"pool_experts", stand_in.pool_experts},
          {"pool_bytes", stand_in.pool_bytes()}};
}

Report settings_json(const FullDepthResult& result) {
  const FullDepthCase& settings = result.settings;
  const MemoryBudgets& budgets = result.plan.budgets;
  return {{"memory_bytes", budgets.host_bytes},
          {"gpu_memory_bytes", budgets.gpu_bytes ? Report(*budgets.gpu_bytes) : Report()},
          {"trunk_host_bytes", result.plan.trunk.host_bytes},
          {"trunk_disk_bytes", result.plan.trunk.disk_bytes},
          {"cache_slots", result.plan.cache_slots},
          {"gpu_cache_slots", result.plan.gpu_cache_slots},
          {"expert_buffers", result.plan.expert_buffers},
          {"gpu_expert_buffers", result.plan.gpu_expert_buffers},
          {"routed_experts", result.routed_experts},
          {"clients", settings.clients},
          {"synthetic_context_positions", settings.context_positions},
          {"sequence_bytes", result.plan.state_bytes + result.plan.context_bytes(settings.context_positions + 1, 1)},
          {"prompt_tokens", settings.prompt_tokens},
          {"warm_up_tokens", settings.warm_up_tokens}};
}

Report timed_json(const FullDepthResult& result) {
  Report value = result_json(result.phase, result.drives);
  value.update({{"floor_seconds", result.phase.floor.seconds()},
                {"floor_uploaded_bytes", result.work.uploaded_bytes},
                {"attention_seconds", total_of(result, &LayerSeconds::attention)},
                {"feed_forward_seconds", total_of(result, &LayerSeconds::feed_forward)},
                {"token_seconds", result.token_seconds},
                {"layer_attention_microseconds", by_layer(result, &LayerSeconds::attention)},
                {"layer_feed_forward_microseconds", by_layer(result, &LayerSeconds::feed_forward)},
                {"layer_read_wait_microseconds", by_layer(result, &LayerSeconds::read_wait)}});
  return value;
}

Report draft_trial_json(const DraftTrial& trial) {
  Report texts;
  for (const DraftedText& text : trial.texts) {
    texts[text.kind] = {{"auto_tokens_per_second", text.auto_tokens_per_second},
                        {"auto_widths", text.auto_widths},
                        {"fixed_tokens_per_second", text.fixed_tokens_per_second}};
  }
  return {{"injected_acceptance", true},
          {"width_seconds", trial.width_seconds},
          {"texts", texts},
          {"block_rows", trial.block_rows},
          {"block_seconds", trial.block_seconds}};
}

std::string draft_trial_text(const DraftTrial& trial) {
  const double plain = trial.plain_tokens_per_second();
  std::string lines = fmt::format("  acceptance: INJECTED from published figures\n  plain: {:.2f} tokens/s\n", plain);
  for (const DraftedText& text : trial.texts) {
    const std::vector<double>& fixed = text.fixed_tokens_per_second;
    const auto best = std::max_element(fixed.begin(), fixed.end());
    lines += fmt::format("  {}: auto {:.2f}x plain with widths {}; {:.1f}% of the best fixed width, {}\n", text.kind,
                         text.auto_tokens_per_second / plain, fmt::join(text.auto_widths, ", "),
                         100 * text.auto_tokens_per_second / *best, best - fixed.begin());
  }
  return lines + fmt::format("  fully predictable: {:.2f}x plain in a block of {} rows\n",
                             ratio(trial.block_rows, trial.block_seconds) / plain, trial.block_rows);
}

std::pair<const char*, Report> outcome_json(const FullDepthResult& result) {
  if (result.drafts) return {"drafts", draft_trial_json(*result.drafts)};
  return {result.settings.times_prompt() ? "prompt" : "decode", timed_json(result)};
}

}  // namespace

std::string full_depth_heading(const FullDepthBenchmark& benchmark) {
  const StandIn& stand_in = benchmark.stand_in();
  const ModelConfig& config = stand_in.model.config;
  return fmt::format(
      "{}{}\nweights: random; {} layers, a {} of {}, and {} experts folded onto a pool of {} ({})\n"
      "drives: EMULATED, from host memory; reads checked\n"
      "routes: INJECTED, with their predictions, from a generator fitted to published figures\n{}start-up: {}\n",
      kLabel, is_full_size(stand_in) ? "" : "; NOT at full size", config.layers(),
      describe_trunk(stand_in.model.catalogue), format_bytes(multiplied_trunk_bytes(stand_in.model.catalogue)),
      logical_experts(config), stand_in.pool_experts, format_bytes(stand_in.pool_bytes()),
      ceilings_text(benchmark.ceilings()), format_duration(benchmark.start_up_seconds()));
}

std::string full_depth_text(const FullDepthResult& result) {
  const FullDepthCase& settings = result.settings;
  std::string text = fmt::format("\ncase {}{} ({})\n  engine: {}\n", settings.name,
                                 is_standard(settings) ? "" : ", changed by options", kLabel, result.engine);
  text += fmt::format("  set-up: {} loading, {} taking memory, {} warming up\n", format_duration(result.load_seconds),
                      format_duration(result.buffer_seconds), format_duration(result.warm_up_seconds));
  if (settings.context_positions > 0) {
    text += fmt::format("  context: {} positions of SYNTHETIC state, in {}\n", settings.context_positions,
                        format_bytes(result.plan.context_bytes(settings.context_positions, 0)));
  }
  if (result.drafts) return text + draft_trial_text(*result.drafts);
  text += result_text(settings.times_prompt() ? "prompt" : "decode", result.phase, result.drives, true);
  text +=
      fmt::format("    host: {:.1f} cores busy; it can emulate {}, and reads came {:.2f} ms late\n", result.busy_cores,
                  format_rate(result.host_bytes_per_second), 1e3 * result.drive_lateness_seconds);
  if (result.host_is_limit()) text += "  THE HOST IS A LIMIT: real drives of these rates may do better\n";
  if (!result.logits_agree) text += "  THE LOGITS DIFFER: these figures do not count\n";
  return text;
}

std::string full_depth_json(const FullDepthBenchmark& benchmark, const FullDepthResult& result) {
  const Ceilings& ceilings = benchmark.ceilings();
  const auto [outcome_name, outcome] = outcome_json(result);
  return json_line({{"label", kLabel},
                    {"case", result.settings.name},
                    {"standard", is_standard(result.settings)},
                    {"model", result.engine},
                    {"synthetic_weights", true},
                    {"emulated_drives", result.settings.drive_bytes_per_second},
                    {"injected_routes", true},
                    {"reads_checked", true},
                    {"logits_agree", result.logits_agree},
                    {"logits_checksum", fmt::format("{:016x}", result.logits_checksum)},
                    {"memory_bytes_per_second", ceilings.memory_bytes_per_second},
                    {"operations_per_second", ceilings.operations_per_second},
                    {"link_bytes_per_second", ceilings.link_bytes_per_second},
                    {"stand_in", stand_in_json(benchmark.stand_in())},
                    {"settings", settings_json(result)},
                    {"set_up",
                     {{"start_up_seconds", benchmark.start_up_seconds()},
                      {"load_seconds", result.load_seconds},
                      {"buffer_seconds", result.buffer_seconds},
                      {"warm_up_seconds", result.warm_up_seconds}}},
                    {"host",
                     {{"is_limit", result.host_is_limit()},
                      {"bytes_per_second", result.host_bytes_per_second},
                      {"drive_lateness_seconds", result.drive_lateness_seconds},
                      {"busy_cores", result.busy_cores},
                      {"peak_resident_bytes", peak_resident_bytes()}}},
                    {outcome_name, outcome}});
}

namespace {

constexpr uint64_t kMaxWarmUpTokens = 100'000;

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

// The memory that the stand-in may take beside the largest budget.
uint64_t room_beside(std::span<const FullDepthCase> cases) {
  const uint64_t available_bytes = available_memory_bytes();
  uint64_t room_bytes = available_bytes;
  for (const FullDepthCase& settings : cases) {
    const uint64_t budget_bytes = settings.memory_bytes.value_or(0);
    if (budget_bytes > available_bytes) {
      fail("case {} takes {} of memory and {} is available; give a smaller --memory, or choose other cases with --case",
           quote(settings.name), format_bytes(budget_bytes), format_bytes(available_bytes));
    }
    room_bytes = std::min(room_bytes, available_bytes - budget_bytes);
  }
  return room_bytes;
}

}  // namespace

void FullDepthCommand::declare(Options& options) {
  options.flag("--full-depth", is_chosen_, "Time a synthetic stand-in of the released model's size; it needs no files");
  options.option(
      "--case", "NAMES", fmt::format("With --full-depth: {} (default: the first six)", case_names()),
      [this](const std::string& list) {
        for (const std::string_view name : split_list(list)) cases_.push_back(case_named(name));
      },
      Options::Count::kRepeated);
  options.whole("--warm-up", warm_up_tokens_, 0, kMaxWarmUpTokens, "With --full-depth: tokens to decode before timing");
  options.option("--pool", "SIZE", "With --full-depth: distinct bytes behind the experts (default: 32GB)",
                 [this](const std::string& size) { pool_bytes_ = parse_bytes(size); });
  options.text("--config-from", "DIR", config_root_,
               "With --full-depth: take all sizes from this folder's config.json");
}

void FullDepthCommand::check() const {
  for (const auto& [name, given] : {std::pair("--case", !cases_.empty()),
                                    {"--warm-up", warm_up_tokens_.has_value()},
                                    {"--pool", pool_bytes_.has_value()},
                                    {"--config-from", config_root_.has_value()}}) {
    if (given && !is_chosen_) fail("{} needs --full-depth", name);
  }
}

FullDepthCase FullDepthCommand::adjusted(FullDepthCase settings, const Shared& shared) const {
  const EngineOptions& engine = shared.engine;
  if (engine.memory_bytes) settings.memory_bytes = engine.memory_bytes;
  if (engine.gpu_memory_bytes) settings.gpu_memory_bytes = engine.gpu_memory_bytes;
  if (engine.streaming.cache_bytes) settings.cache_bytes = engine.streaming.cache_bytes;
  if (!shared.drive_bytes_per_second.empty()) settings.drive_bytes_per_second = shared.drive_bytes_per_second;
  settings.prompt_tokens = shared.prompt_tokens.value_or(settings.prompt_tokens);
  if (!settings.times_prompt()) {
    settings.decode_tokens = shared.decode_tokens.value_or(settings.decode_tokens);
    settings.warm_up_tokens = warm_up_tokens_.value_or(settings.warm_up_tokens);
  }
  return settings;
}

void FullDepthCommand::run(const Shared& shared, bool json) const {
  StandInOptions stand_in{.config = config_root_ ? read_config(*config_root_) : released_config(),
                          .form = shared.engine.trunk_matrices,
                          .pool_bytes = pool_bytes_.value_or(kDefaultPoolBytes),
                          .seed = shared.seed};
  std::vector<FullDepthCase> cases = cases_.empty() ? full_depth_cases() : cases_;
  if (cases_.empty()) std::erase_if(cases, [](const FullDepthCase& settings) { return !settings.is_usual; });
  for (FullDepthCase& settings : cases) {
    settings = adjusted(settings, shared);
    check_tokens(
        stand_in.config, {},
        settings.context_positions + settings.prompt_tokens + settings.warm_up_tokens + settings.decode_tokens);
  }
  stand_in.room_bytes = room_beside(cases);

  FullDepthBenchmark benchmark(shared.engine, stand_in, interruption(),
                               {[](const std::string& line) { console().show_status(line); }, byte_progress});
  if (!json) console().print(full_depth_heading(benchmark));
  std::optional<std::string> inexact_case;
  for (const FullDepthCase& settings : cases) {
    const FullDepthResult result = benchmark.run(settings);
    console().print(json ? full_depth_json(benchmark, result) : full_depth_text(result));
    if (!result.logits_agree && !inexact_case) inexact_case = settings.name;
  }
  if (inexact_case) {
    fail("case {} gave other logits for the same tokens, so its figures do not count; check the memory, or report this",
         quote(*inexact_case));
  }
}

}  // namespace millrace
