#include "app/cli/outlook_report.h"

#include <nlohmann/json.hpp>

#include "app/cli/generation_options.h"

namespace millrace {
namespace {

uint64_t needed_disk_bytes(const Outlook& outlook) { return outlook.download_bytes + outlook.pack_bytes; }

std::string disk_text(const Forecast& forecast) {
  const Outlook& outlook = forecast.outlook;
  return fmt::format("{} with {} of packs, and up to {} for saved prefixes{}", format_bytes(needed_disk_bytes(outlook)),
                     format_bytes(outlook.pack_bytes), format_bytes(kDefaultStateLimitBytes),
                     forecast.free_disk_bytes
                         ? fmt::format("; the model's folder has {} free", format_bytes(*forecast.free_disk_bytes))
                         : "");
}

std::string agent_text(const Outlook& outlook) {
  if (!outlook.agent_turn_seconds || !outlook.agent_first_turn_seconds)
    return fmt::format("its context of over {} tokens does not fit", kAgentPromptTokens);
  return fmt::format("{} for {} new tokens and a reply of {}; the first, with {}, takes {}",
                     format_duration(*outlook.agent_turn_seconds), kAgentResultTokens, kAgentReplyTokens,
                     kAgentPromptTokens, format_duration(*outlook.agent_first_turn_seconds));
}

std::string limit_text(const Forecast& forecast) {
  const PredictedPhase& decode = forecast.prediction.decode;
  const std::string_view limit = decode.floor.limit();
  if (limit == "link") return "the link to the GPU and the CPU's memory, since most of the weights are on no GPU";
  if (limit == "memory") return "the memory's bandwidth";
  if (limit == "arithmetic") return "the processor's arithmetic";
  const uint64_t trunk_bytes = forecast.plan.division_for(forecast.positions, 1).trunk.disk_bytes;
  return fmt::format(
      "the drives, which read {} for each token{}", format_bytes(static_cast<uint64_t>(decode.work.read_bytes)),
      trunk_bytes > 0 ? fmt::format(", with {} of the trunk that the memory cannot hold", format_bytes(trunk_bytes))
                      : "");
}

std::string purchase_text(const Purchase& purchase) {
  return fmt::format("{}, which cuts that reply to {}", purchase.title, format_duration(purchase.reply_seconds));
}

nlohmann::ordered_json seconds_or_null(const std::optional<double>& seconds) {
  return seconds ? nlohmann::ordered_json(*seconds) : nlohmann::ordered_json();
}

}  // namespace

std::string outlook_text(const Forecast& forecast, double line_bytes_per_second) {
  const Outlook& outlook = forecast.outlook;
  std::string text =
      fmt::format("\nWhat to expect{}, as predicted without drafts:\n", forecast.group ? " of one host" : "");
  const auto add = [&](std::string_view label, const std::string& answer) {
    text += fmt::format("  {:<19}{}\n", label, answer);
  };
  add("Disk space", disk_text(forecast));
  add("Download",
      fmt::format("{} for {} at {:g} Mbit/s", format_duration(ratio(outlook.download_bytes, line_bytes_per_second)),
                  format_bytes(outlook.download_bytes), line_bytes_per_second * 8e-6));
  add("First answer", fmt::format("begins after {}, of which loading takes {}",
                                  format_duration(outlook.first_token_seconds), format_duration(outlook.load_seconds)));
  add(fmt::format("{}-token reply", kReplyTokens), format_duration(outlook.reply_seconds));
  add("An agent's turn", agent_text(outlook));
  add("Longest context", fmt::format("{} tokens", outlook.longest_context));
  add("The limit", limit_text(forecast));
  for (size_t rank = outlook.purchases.size(); rank-- > 1;)
    add("A lesser purchase", purchase_text(outlook.purchases[rank]));
  add("Best purchase",
      outlook.purchases.empty() ? "none, since no one part would gain 5%" : purchase_text(outlook.purchases.front()));
  return text;
}

nlohmann::ordered_json outlook_json(const Forecast& forecast, double line_bytes_per_second) {
  const Outlook& outlook = forecast.outlook;
  auto purchases = nlohmann::ordered_json::array();
  for (const Purchase& purchase : outlook.purchases)
    purchases.push_back(
        {{"kind", purchase.kind}, {"title", purchase.title}, {"reply_seconds", purchase.reply_seconds}});
  return {{"outlook",
           {{"disk_bytes", needed_disk_bytes(outlook)},
            {"download_bytes", outlook.download_bytes},
            {"download_seconds", ratio(outlook.download_bytes, line_bytes_per_second)},
            {"load_seconds", outlook.load_seconds},
            {"first_token_seconds", outlook.first_token_seconds},
            {"reply_seconds", outlook.reply_seconds},
            {"agent_first_turn_seconds", seconds_or_null(outlook.agent_first_turn_seconds)},
            {"agent_turn_seconds", seconds_or_null(outlook.agent_turn_seconds)},
            {"longest_context", outlook.longest_context},
            {"purchases", std::move(purchases)}}}};
}

}  // namespace millrace
