#include "app/cli/benchmark_report.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "app/cli/stats_report.h"

namespace millrace {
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

}  // namespace millrace
