#include "app/cli/stats_report.h"

#include <nlohmann/json.hpp>

#include "app/cli/group_report.h"
#include "app/terminal/console.h"
#include "base/error.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

uint64_t bytes_per_token(const PhaseStats& phase) {
  return phase.rows > 0 ? phase.reads.expert_bytes_read / phase.tokens() : 0;
}

double share_of_bytes(const DriveCounters& drive, const ReadCounters& reads) {
  uint64_t total = 0;
  for (const DriveCounters& each : reads.drives) total += each.bytes_read;
  return ratio(drive.bytes_read, total);
}

nlohmann::ordered_json drafts_json(const PhaseStats& decode) {
  return {{"drafted", decode.drafted},
          {"accepted", decode.accepted},
          {"tokens_per_pass", ratio(decode.tokens(), decode.passes)}};
}

}  // namespace

std::vector<std::string> phase_lines(const PhaseStats& phase, std::span<const DriveInfo> drives) {
  const ReadCounters& reads = phase.reads;
  std::vector<std::string> lines = {
      fmt::format("time: {} read wait, {} compute", format_duration(reads.wait_seconds),
                  format_duration(phase.compute_seconds())),
      fmt::format("experts: {} read, {} a token; cache hit rate {:.1f}%", format_bytes(reads.expert_bytes_read),
                  format_bytes(bytes_per_token(phase)), 100 * reads.hit_rate()),
      reads.experts_read_ahead == 0
          ? "read-ahead: none"
          : fmt::format("read-ahead: {} experts, precision {:.1f}%, {} read in vain", reads.experts_read_ahead,
                        100 * reads.read_ahead_precision(), format_bytes(reads.bytes_read_in_vain))};
  if (reads.trunk_bytes_read + reads.trunk_bytes_uploaded > 0) {
    lines.push_back(fmt::format("trunk: {} read", format_bytes(reads.trunk_bytes_read)));
    if (reads.trunk_bytes_uploaded > 0)
      lines.back() += fmt::format(", {} uploaded", format_bytes(reads.trunk_bytes_uploaded));
  }
  if (reads.gpu_cache_hits + reads.expert_bytes_uploaded > 0) {
    lines.push_back(fmt::format("GPU: cache hit rate {:.1f}%; {} uploaded ({} early) and {} in vain; {} handed down",
                                100 * ratio(reads.gpu_cache_hits, reads.experts_needed),
                                format_bytes(reads.expert_bytes_uploaded), format_bytes(reads.bytes_uploaded_early),
                                format_bytes(reads.bytes_uploaded_in_vain),
                                format_bytes(reads.expert_bytes_downloaded)));
  }
  if (reads.trunk_bytes_on_cpu + reads.expert_bytes_on_cpu > 0) {
    lines.push_back(fmt::format("CPU: {} of the trunk and {} of experts multiplied beside the GPU",
                                format_bytes(reads.trunk_bytes_on_cpu), format_bytes(reads.expert_bytes_on_cpu)));
  }
  for (size_t index = 0; index < reads.drives.size(); ++index) {
    const DriveCounters& drive = reads.drives[index];
    lines.push_back(fmt::format(
        "drive {} {}: {:.2f} GB/s while busy, busy {:.0f}% of the time, share {:.1f}%, last in {} of {} layers",
        index + 1, quote(drives[index].name), ratio(drive.bytes_read, drive.busy_seconds) / 1e9,
        100 * ratio(drive.busy_seconds, phase.seconds), 100 * share_of_bytes(drive, reads), drive.layers_finished_last,
        reads.layers_read));
    if (drive.faults + drive.stragglers > 0)
      lines.back() += fmt::format(", {} faults, {} stragglers", drive.faults, drive.stragglers);
  }
  for (size_t rank = 0; rank < reads.hosts.size(); ++rank) lines.push_back(host_line(rank, reads.hosts[rank]));
  return lines;
}

void print_stats(const Engine& engine, const Generation& generation) {
  const auto& [reused_tokens, prefill, decode, missed_prefix] = generation.stats;
  const auto print_details = [&engine](const PhaseStats& phase) {
    if (phase.passes == 0) return;
    for (const std::string& line : phase_lines(phase, engine.drives())) console().note("  " + line);
  };
  console().note("model: " + engine.description());
  console().note(fmt::format("prompt: {} tokens ({} reused) in {}, {:.2f} tokens/s; passes: {}",
                             reused_tokens + prefill.rows, reused_tokens, format_duration(prefill.seconds),
                             ratio(prefill.rows, prefill.seconds), prefill.passes));
  print_details(prefill);
  console().note(fmt::format("decode: {} tokens in {}, {:.2f} tokens/s after the first; passes: {}",
                             generation.ids.size(), format_duration(decode.seconds),
                             ratio(decode.tokens(), decode.seconds), decode.passes));
  if (decode.passes > 0) {
    console().note(fmt::format("  drafts: {} drafted, {} accepted; {:.2f} tokens a pass", decode.drafted,
                               decode.accepted, ratio(decode.tokens(), decode.passes)));
  }
  print_details(decode);
}

nlohmann::ordered_json phase_json(const PhaseStats& phase, std::span<const DriveInfo> drives) {
  const ReadCounters& reads = phase.reads;
  auto drive_list = nlohmann::ordered_json::array();
  for (size_t index = 0; index < reads.drives.size(); ++index) {
    const DriveCounters& drive = reads.drives[index];
    drive_list.push_back({{"name", drives[index].name},
                          {"bytes_read", drive.bytes_read},
                          {"busy_seconds", drive.busy_seconds},
                          {"bytes_per_second", ratio(drive.bytes_read, drive.busy_seconds)},
                          {"share", share_of_bytes(drive, reads)},
                          {"layers_finished_last", drive.layers_finished_last},
                          {"faults", drive.faults},
                          {"stragglers", drive.stragglers}});
  }
  nlohmann::ordered_json fields = {{"passes", phase.passes},
                                   {"tokens", phase.tokens()},
                                   {"drafted", phase.drafted},
                                   {"accepted", phase.accepted},
                                   {"seconds", phase.seconds},
                                   {"read_wait_seconds", reads.wait_seconds},
                                   {"compute_seconds", phase.compute_seconds()},
                                   {"expert_bytes_read", reads.expert_bytes_read},
                                   {"bytes_per_token", bytes_per_token(phase)},
                                   {"experts_needed", reads.experts_needed},
                                   {"cache_hits", reads.cache_hits},
                                   {"hit_rate", reads.hit_rate()},
                                   {"experts_read_ahead", reads.experts_read_ahead},
                                   {"read_ahead_precision", reads.read_ahead_precision()},
                                   {"bytes_read_in_vain", reads.bytes_read_in_vain},
                                   {"gpu_cache_hits", reads.gpu_cache_hits},
                                   {"trunk_bytes_read", reads.trunk_bytes_read},
                                   {"trunk_bytes_uploaded", reads.trunk_bytes_uploaded},
                                   {"expert_bytes_uploaded", reads.expert_bytes_uploaded},
                                   {"bytes_uploaded_early", reads.bytes_uploaded_early},
                                   {"bytes_uploaded_in_vain", reads.bytes_uploaded_in_vain},
                                   {"expert_bytes_downloaded", reads.expert_bytes_downloaded},
                                   {"trunk_bytes_on_cpu", reads.trunk_bytes_on_cpu},
                                   {"expert_bytes_on_cpu", reads.expert_bytes_on_cpu},
                                   {"gpu_waits", reads.gpu_waits},
                                   {"layers_read", reads.layers_read},
                                   {"drives", drive_list}};
  if (!reads.hosts.empty()) fields["hosts"] = hosts_json(reads.hosts);
  return fields;
}

nlohmann::ordered_json stats_json(const GenerationStats& stats, std::span<const DriveInfo> drives) {
  nlohmann::ordered_json totals = {
      {"prefill_seconds", stats.prefill.seconds},
      {"decode_seconds", stats.decode.seconds},
      {"passes", stats.prefill.passes + stats.decode.passes},
      {"expert_bytes_read", stats.prefill.reads.expert_bytes_read + stats.decode.reads.expert_bytes_read}};
  totals["reused_tokens"] = stats.reused_tokens;
  totals.update(drafts_json(stats.decode));
  totals.update({{"prefill", phase_json(stats.prefill, drives)}, {"decode", phase_json(stats.decode, drives)}});
  return totals;
}

nlohmann::ordered_json trunk_form_json(MatrixForm form) {
  return {{"spine", name_of(form)}, {"exact", form != MatrixForm::kInt8}};
}

std::string json_line(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', true, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

}  // namespace millrace
