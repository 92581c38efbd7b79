#include "app/cli/group_report.h"

#include <nlohmann/json.hpp>

namespace millrace {
namespace {

const char* group_limit_of(const PredictedPhase& phase) {
  const double expert_seconds = phase.seconds - phase.trunk_seconds;
  if (phase.trunk_seconds > expert_seconds) return "trunk";
  if (phase.network_seconds > 0.8 * phase.floor.read_seconds && phase.network_seconds > expert_seconds / 2)
    return "network";
  return phase.floor.read_seconds > expert_seconds / 2 ? "drives" : "processors";
}

nlohmann::ordered_json group_prediction_json(const Prediction& prediction, size_t positions) {
  const auto phase_of = [](const PredictedPhase& phase, size_t tokens) -> nlohmann::ordered_json {
    return {{"seconds", phase.seconds},
            {"tokens_per_second", ratio(tokens, phase.seconds)},
            {"limit", group_limit_of(phase)},
            {"trunk_seconds", phase.trunk_seconds},
            {"network_seconds", phase.network_seconds},
            {"network_bytes_per_token", ratio(phase.network_bytes, tokens)}};
  };
  return {{"hit_rate", prediction.hit_rate},
          {"decode", phase_of(prediction.decode, 1)},
          {"prompt", phase_of(prediction.prompt, positions)}};
}

}  // namespace

nlohmann::ordered_json hosts_json(std::span<const HostCounters> hosts) {
  auto list = nlohmann::ordered_json::array();
  for (const HostCounters& host : hosts) {
    list.push_back({{"rank", list.size()},
                    {"name", host.name},
                    {"bytes_read", host.bytes_read},
                    {"experts_needed", host.experts_needed},
                    {"cache_hits", host.cache_hits},
                    {"read_wait_seconds", host.read_wait_seconds},
                    {"awaited_seconds", host.awaited_seconds},
                    {"trunk_bytes_multiplied", host.trunk_bytes_multiplied},
                    {"network_bytes_in", host.network_bytes_in},
                    {"network_bytes_out", host.network_bytes_out}});
  }
  return list;
}

std::string host_line(size_t rank, const HostCounters& host) {
  return fmt::format("host {} (rank {}): {} read, cache hit rate {:.1f}%, {} read wait, awaited for {}; {} in, {} out",
                     quote(host.name), rank, format_bytes(host.bytes_read),
                     100 * ratio(host.cache_hits, host.experts_needed), format_duration(host.read_wait_seconds),
                     format_duration(host.awaited_seconds), format_bytes(host.network_bytes_in),
                     format_bytes(host.network_bytes_out));
}

std::string shares_text(std::span<const HostShare> shares) {
  constexpr const char* kRow = "{:>11}  {:>9}  {:>9}  {}\n";
  std::string table = fmt::format(fmt::runtime(kRow), "rate", "before", "after", "experts on");
  for (const HostShare& share : shares) {
    table += fmt::format(fmt::runtime(kRow), format_rate(share.bytes_per_second), format_bytes(share.bytes_before),
                         format_bytes(share.bytes_after), share.host);
  }
  return table;
}

std::string group_forecast_text(const Forecast& forecast) {
  std::string text;
  if (forecast.group) {
    const auto& [shape, names, prediction] = *forecast.group;
    text = fmt::format("\nWith {} hosts{}, at {:.3g} Gbit/s:\n", shape.hosts.size(),
                       names.empty() ? " like this one" : "", shape.network_bytes_per_second * 8e-9);
    for (size_t rank = 0; rank < names.size(); ++rank) {
      const GroupShape::Host& host = shape.hosts[rank];
      text += fmt::format("  host {} (rank {}): drives of {}{}\n", quote(names[rank]), rank,
                          format_rate(host.read_bytes_per_second),
                          rank > 0 ? fmt::format(", {} of spare memory", format_bytes(host.spare_memory_bytes)) : "");
    }
    const PredictedPhase& decode = prediction.decode;
    text += fmt::format(
        "  decode {:.3g} tokens/s, with {:.0f}% cache hits, held back most by the {}\n"
        "  a token takes {} for the trunk, and {} for {} on the network\n  the prompt takes {}\n",
        1 / decode.seconds, 100 * prediction.hit_rate, group_limit_of(decode), format_duration(decode.trunk_seconds),
        format_duration(decode.network_seconds), format_bytes(static_cast<uint64_t>(decode.network_bytes)),
        format_duration(prediction.prompt.seconds));
  }
  return text + fmt::format("Another host like this one would make it {:.3g} tokens/s, and {} for the prompt\n",
                            1 / forecast.with_another_host.decode.seconds,
                            format_duration(forecast.with_another_host.prompt.seconds));
}

nlohmann::ordered_json group_forecast_json(const Forecast& forecast) {
  nlohmann::ordered_json fields = {
      {"with_another_host", group_prediction_json(forecast.with_another_host, forecast.positions)}};
  if (!forecast.group) return fields;
  const auto& [shape, names, prediction] = *forecast.group;
  fields["group"] = group_prediction_json(prediction, forecast.positions);
  for (size_t rank = 0; rank < shape.hosts.size(); ++rank) {
    fields["hosts"].push_back({{"rank", rank},
                               {"name", names.empty() ? "" : names[rank]},
                               {"drive_bytes_per_second", shape.hosts[rank].read_bytes_per_second},
                               {"spare_memory_bytes", rank > 0 ? shape.hosts[rank].spare_memory_bytes : 0}});
  }
  return fields;
}

}  // namespace millrace
