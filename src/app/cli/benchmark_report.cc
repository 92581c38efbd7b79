#include "app/cli/benchmark_report.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "app/cli/group_report.h"
#include "app/cli/stats_report.h"
#include "storage/checkpoint/releases.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

double share_of_drives(const PhaseResult& phase) {
  return ratio(phase.useful_bytes_per_second(), phase.drive_bytes_per_second);
}

std::string ceilings_text(const Ceilings& ceilings) {
  std::string text = fmt::format("ceilings: memory {}, {:.0f} GFLOP/s", format_rate(ceilings.memory_bytes_per_second),
                                 ceilings.operations_per_second / 1e9);
  if (ceilings.link_bytes_per_second > 0) text += ", link " + format_rate(ceilings.link_bytes_per_second);
  if (ceilings.cpu_memory_bytes_per_second > 0) {
    text += fmt::format("; the CPU's memory {}, {:.0f} GFLOP/s", format_rate(ceilings.cpu_memory_bytes_per_second),
                        ceilings.cpu_operations_per_second / 1e9);
  }
  return text + "\n";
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

using Report = nlohmann::ordered_json;

constexpr std::string_view kLabel = "SYNTHETIC STAND-IN, not the released model";

bool is_full_size(const StandIn& stand_in) {
  return stand_in.model.config == released_config(stand_in.model.config.family()) &&
         stand_in.pool_bytes() >= kDefaultPoolBytes;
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
          {"model", release_of(config.family()).short_name},
          {"layers", config.layers()},
          {"spine", name_of(trunk_form(stand_in.model.catalogue))},
          {"trunk_bytes", multiplied_trunk_bytes(stand_in.model.catalogue)},
          {"experts", logical_experts(config)},
          {"packed_scales", stand_in.has_packed_scales},
          {"pool_experts", stand_in.pool_experts},
          {"pool_bytes", stand_in.pool_bytes()}};
}

Report settings_json(const FullDepthResult& result) {
  const FullDepthCase& settings = result.settings;
  const MemoryBudgets& budgets = result.plan.budgets;
  return {{"memory_bytes", budgets.host_bytes},
          {"gpu_memory_bytes", budgets.gpu_bytes ? Report(*budgets.gpu_bytes) : Report()},
          {"link_limit_bytes_per_second",
           settings.link_bytes_per_second ? Report(*settings.link_bytes_per_second) : Report()},
          {"trunk_host_bytes", result.plan.trunk.host_bytes},
          {"trunk_disk_bytes", result.plan.trunk.disk_bytes},
          {"cache_slots", result.plan.cache_slots},
          {"gpu_cache_slots", result.plan.gpu_cache_slots},
          {"expert_buffers", result.plan.expert_buffers},
          {"gpu_expert_buffers", result.plan.gpu_expert_buffers},
          {"routed_experts", result.routed_experts},
          {"clients", result.clients},
          {"host_states", result.plan.host_states},
          {"synthetic_context_positions", settings.context_positions},
          {"sequence_bytes", result.plan.state_bytes + result.plan.context_bytes(settings.context_positions + 1, 1)},
          {"prompt_tokens", settings.prompt_tokens},
          {"warm_up_tokens", settings.warm_up_tokens}};
}

Report timed_json(const FullDepthResult& result) {
  Report value = result_json(result.phase, result.drives);
  value.update({{"floor_seconds", result.phase.floor.seconds()},
                {"planned_seconds", result.planned_seconds},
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

std::string benchmark_text(const BenchmarkOptions& options, const BenchmarkResult& result) {
  const bool emulated = !options.emulated_bytes_per_second.empty();
  std::vector<std::string> rates;
  rates.reserve(options.emulated_bytes_per_second.size());
  for (const double rate : options.emulated_bytes_per_second) rates.push_back(format_rate(rate));
  std::string text =
      fmt::format("model: {}\nweights: {}\n", result.engine,
                  result.has_random_weights ? "SYNTHETIC (random), not the released model" : "the checkpoint's own");
  text +=
      fmt::format("drives: {}; reads {}\n", emulated ? fmt::format("EMULATED at {}", fmt::join(rates, ", ")) : "real",
                  result.reads_are_checked ? "checked" : "unchecked");
  text +=
      fmt::format("routes: {}\n", options.generated_routes
                                      ? "INJECTED, with their predictions, from a generator fitted to published figures"
                                      : "the model's own");
  if (const std::optional<double> rate = options.emulated_network_bytes_per_second)
    text += fmt::format("network: EMULATED at {:.3g} Gbit/s, and scaled as the drives are\n", *rate * 8e-9);
  text += ceilings_text(result.ceilings);
  text += fmt::format("Every run gave the logits of plain reads{}. Times are the median of {}.\n",
                      options.expected.is_given() ? ", and the expected output" : "", options.repetitions);
  for (size_t index = 0; index < result.arms.size(); ++index) {
    const ArmResult& arm = result.arms[index];
    text +=
        fmt::format("\narm {}\n", options.arms[index].name) + result_text("prompt", arm.prompt, arm.drives, emulated);
    text += result_text(options.arms[index].slowed_drive ? "decode after the slowdown" : "decode", arm.decode,
                        arm.drives, emulated);
  }
  return text;
}

std::string benchmark_json(const BenchmarkOptions& options, const BenchmarkResult& result) {
  auto arms = nlohmann::ordered_json::array();
  for (size_t index = 0; index < result.arms.size(); ++index) {
    const ArmResult& arm = result.arms[index];
    arms.push_back({{"name", options.arms[index].name},
                    {"prompt", result_json(arm.prompt, arm.drives)},
                    {"decode", result_json(arm.decode, arm.drives)}});
  }
  nlohmann::ordered_json report = {{"model", result.engine},
                                   {"synthetic_weights", result.has_random_weights},
                                   {"emulated_drives", options.emulated_bytes_per_second},
                                   {"injected_routes", options.generated_routes},
                                   {"reads_checked", result.reads_are_checked},
                                   {"memory_bytes_per_second", result.ceilings.memory_bytes_per_second},
                                   {"operations_per_second", result.ceilings.operations_per_second},
                                   {"link_bytes_per_second", result.ceilings.link_bytes_per_second},
                                   {"ids", result.ids},
                                   {"arms", arms}};
  if (const ReadCounters first = result.arms[0].prompt.stats.reads + result.arms[0].decode.stats.reads;
      !first.hosts.empty())
    report["hosts"] = hosts_json(first.hosts);
  if (options.emulated_network_bytes_per_second)
    report["emulated_network"] = *options.emulated_network_bytes_per_second;
  if (result.trunk_form != MatrixForm::kShipped) report.update(trunk_form_json(result.trunk_form));
  return json_line(report);
}

std::string full_depth_heading(const FullDepthBenchmark& benchmark) {
  const StandIn& stand_in = benchmark.stand_in();
  const ModelConfig& config = stand_in.model.config;
  return fmt::format(
      "{}{}\nweights: random; {} layers, a {} of {}, and {} experts folded onto a pool of {} ({}){}\n"
      "drives: EMULATED, from host memory; reads checked\n"
      "routes: INJECTED, with their predictions, from a generator fitted to published figures\n{}start-up: {}\n",
      kLabel, is_full_size(stand_in) ? "" : "; NOT at full size", config.layers(),
      describe_trunk(stand_in.model.catalogue), format_bytes(multiplied_trunk_bytes(stand_in.model.catalogue)),
      logical_experts(config), stand_in.pool_experts, format_bytes(stand_in.pool_bytes()),
      stand_in.has_packed_scales ? ", with packed scales" : "", ceilings_text(benchmark.ceilings()),
      format_duration(benchmark.start_up_seconds()));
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
  if (settings.is_batch) {
    text += fmt::format(
        "  batch: {} sequences, {} of them with their state behind a link; {} of the trunk streams from the drives\n",
        result.clients, result.plan.host_states, format_bytes(result.plan.trunk.disk_bytes));
  }
  if (result.drafts) return text + draft_trial_text(*result.drafts);
  text += result_text(settings.times_prompt() ? "prompt" : "decode", result.phase, result.drives, true);
  if (result.planned_seconds > 0) {
    text += fmt::format("    plan: it predicts {}, {:+.0f}%\n", format_duration(result.planned_seconds),
                        100 * (result.planned_seconds / result.phase.stats.seconds - 1));
  }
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
                    {"cpu_memory_bytes_per_second", ceilings.cpu_memory_bytes_per_second},
                    {"cpu_operations_per_second", ceilings.cpu_operations_per_second},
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

}  // namespace millrace
