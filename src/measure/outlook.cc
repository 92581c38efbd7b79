#include "measure/outlook.h"

#include "base/error.h"
#include "engine/engine.h"

namespace millrace {
namespace {

// The vision tower, and DSpark for each family, as the releases have them.
constexpr uint64_t kTowerBytes = 900'000'000;
constexpr std::array<uint64_t, 2> kDsparkDownloadBytes = {7'100'000'000, 5'000'000'000};

constexpr uint64_t kFurtherMemoryBytes = 64 * kGiB;
constexpr std::string_view kMachineWithBetterGpu = "rtx-5090";
// A smaller gain is within the error of a prediction.
constexpr double kLeastGain = 1.05;

void add_sizes(const ModelConfig& config, Outlook& outlook) {
  for (const auto& [name, tensor] : implied_catalogue(config).trunk) outlook.download_bytes += tensor.range.size_bytes;
  outlook.download_bytes += config.routed_layers() * config.moe.experts * expert_layout(config.moe).size_bytes;
  if (is_worth_saving_prefixes(config))
    outlook.download_bytes += kTowerBytes + kDsparkDownloadBytes.at(static_cast<size_t>(config.family()));
  for (const auto& [name, tensor] : implied_catalogue(config, MatrixForm::kPacked).trunk)
    outlook.pack_bytes += tensor.form == MatrixForm::kPacked ? tensor.range.size_bytes : 0;
}

void add_waits(const OutlookRequest& request, Outlook& outlook) {
  const ModelConfig& config = request.model.config;
  const MemoryPlan& plan = request.plan;
  const auto prompt_seconds = [&](size_t saved_positions, size_t positions) {
    return predict_prompt(config, request.model.catalogue, plan, request.ceilings, saved_positions, positions).seconds;
  };
  outlook.longest_context = std::min(config.max_positions, plan.most_positions());
  const uint64_t drafter_bytes = request.drafts.dspark ? request.drafts.dspark->weight_bytes() : 0;
  outlook.load_seconds =
      ratio(plan.trunk_bytes - plan.trunk.disk_bytes + drafter_bytes, request.ceilings.read_bytes_per_second);
  outlook.first_token_seconds =
      outlook.load_seconds + prompt_seconds(0, std::min(kQuestionTokens, outlook.longest_context));
  outlook.reply_seconds = kReplyTokens * request.prediction.decode.seconds;

  const size_t saved_positions = kAgentPromptTokens + kAgentReplyTokens;
  const size_t positions = saved_positions + kAgentResultTokens;
  if (positions + kAgentReplyTokens > outlook.longest_context) return;
  const double reply_seconds =
      kAgentReplyTokens *
      predict_speed(config, request.model.catalogue, plan, request.ceilings, positions).decode.seconds;
  outlook.agent_first_turn_seconds = prompt_seconds(0, kAgentPromptTokens) + reply_seconds;
  outlook.agent_turn_seconds = prompt_seconds(saved_positions, positions) + reply_seconds;
}

void add_purchases(const OutlookRequest& request, Outlook& outlook) {
  const auto consider = [&](Purchase purchase, const MemoryPlan& plan, const Ceilings& ceilings) {
    purchase.reply_seconds =
        kReplyTokens *
        predict_speed(request.model.config, request.model.catalogue, plan, ceilings, request.positions).decode.seconds;
    if (purchase.reply_seconds * kLeastGain <= outlook.reply_seconds) outlook.purchases.push_back(std::move(purchase));
  };
  Ceilings ceilings = request.ceilings;
  ceilings.read_bytes_per_second += request.further_drive_bytes_per_second;
  consider({"drive", "another SSD of " + format_rate(request.further_drive_bytes_per_second)}, request.plan, ceilings);

  const MemoryShares shares{request.plan.budgets, request.plan.extras.helpers};
  // Nothing can be added to such a machine but drives.
  if (shares.budgets.gpu_reads_in_place) return;
  MemoryShares with_memory = shares;
  with_memory.budgets.host_bytes += kFurtherMemoryBytes;
  consider({"memory", "64 GB more memory"}, request.plan_within(with_memory), request.ceilings);

  const NamedMachine& better = find_machine(kMachineWithBetterGpu);
  if (shares.budgets.gpu_bytes >= better.budgets.gpu_bytes) return;
  ceilings = better.ceilings;
  ceilings.read_bytes_per_second = request.ceilings.read_bytes_per_second;
  const bool has_helper = shares.helpers.has_cpu || !shares.budgets.gpu_bytes;
  ceilings.cpu_memory_bytes_per_second = shares.budgets.gpu_bytes ? request.ceilings.cpu_memory_bytes_per_second
                                                                  : request.ceilings.memory_bytes_per_second;
  ceilings.cpu_operations_per_second =
      shares.budgets.gpu_bytes ? request.ceilings.cpu_operations_per_second : request.ceilings.operations_per_second;
  try {
    consider({"gpu", "a GPU of 32 GB, such as an RTX 5090 on PCIe 5.0"},
             request.plan_within(
                 {{shares.budgets.host_bytes, better.budgets.gpu_bytes}, {has_helper, shares.helpers.gpu_bytes}}),
             ceilings);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that GPU could not be used with these budgets.
  }
}

}  // namespace

Outlook make_outlook(const OutlookRequest& request) {
  Outlook outlook;
  add_sizes(request.model.config, outlook);
  add_waits(request, outlook);
  add_purchases(request, outlook);
  std::ranges::sort(outlook.purchases, {}, &Purchase::reply_seconds);
  return outlook;
}

}  // namespace millrace
