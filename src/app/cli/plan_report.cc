#include "app/cli/plan_report.h"

#include <nlohmann/json.hpp>

#include "app/cli/group_report.h"
#include "app/cli/outlook_report.h"
#include "app/cli/stats_report.h"
#include "storage/checkpoint/releases.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

struct Part {
  const char* label;
  const char* key;
  uint64_t host_bytes = 0;
  uint64_t gpu_bytes = 0;
};

// The parts of the memory while decoding at the end of the context. The last entry is the sum of the others.
std::vector<Part> parts_of(const MemoryPlan& plan, const MemoryDivision& division, size_t positions) {
  const TrunkLayout& trunk = division.trunk;
  std::vector<Part> parts = {
      {"Trunk", "trunk_bytes", trunk.host_buffer_bytes},
      {"Trunk rings", "trunk_ring_bytes", trunk.read_ring_bytes(), trunk.upload_ring_bytes()},
      {"Sequence state and rows", "sequence_bytes"},
      {"Expert buffers", "expert_buffer_bytes", division.expert_buffers * plan.bytes_per_slot,
       plan.gpu_expert_buffers * plan.bytes_per_slot},
      {"Expert cache", "expert_cache_bytes", division.cache_slots * plan.bytes_per_slot,
       division.gpu_cache_slots * plan.bytes_per_slot},
      {"Program and scratch", "overhead_bytes", plan.overhead.host_bytes, plan.overhead.gpu_bytes.value_or(0)},
      {"Saved prefixes", "prefix_bytes", plan.extras.prefix_bytes},
      {"Drafts", "draft_bytes", plan.extras.host_bytes}};
  uint64_t Part::*const backend = plan.budgets.gpu_bytes ? &Part::gpu_bytes : &Part::host_bytes;
  parts[0].*backend = plan.trunk_bytes - trunk.streamed_bytes() - trunk.side_gpu_bytes();
  parts[2].*backend = plan.state_bytes + std::max(plan.flexible_bytes, plan.context_bytes(positions, 1));
  parts.back().*backend += plan.extras.backend_bytes;
  Part unused{"Unused", "unused_bytes", plan.budgets.host_bytes, plan.budgets.gpu_bytes.value_or(0)};
  for (const Part& part : parts) {
    unused.host_bytes -= part.host_bytes;
    unused.gpu_bytes -= part.gpu_bytes;
  }
  parts.push_back(unused);
  parts.push_back({"Budget", "budget_bytes", plan.budgets.host_bytes, plan.budgets.gpu_bytes.value_or(0)});
  return parts;
}

std::string released_name(ModelFamily family) { return fmt::format("the released {}", release_of(family).title); }

// For each further GPU.
nlohmann::ordered_json further_gpus_json(const MemoryPlan& plan, const MemoryDivision& division) {
  auto gpus = nlohmann::ordered_json::array();
  for (size_t gpu = 0; gpu < division.side_gpu_cache_slots.size(); ++gpu) {
    gpus.push_back({{"trunk_bytes", division.trunk.side_gpu_bytes(gpu)},
                    {"expert_cache_bytes", division.side_gpu_cache_slots[gpu] * plan.bytes_per_slot}});
  }
  return gpus;
}

std::string ceiling_text(const SourcedCeiling& ceiling) {
  const std::string name = ceiling.name.starts_with("cpu_") ? "CPU's " + ceiling.name.substr(4) : ceiling.name;
  return fmt::format("Rate of the {}: {} ({})\n", name,
                     name.ends_with("arithmetic") ? fmt::format("{:.3g} TFLOP/s", ceiling.per_second / 1e12)
                                                  : format_rate(ceiling.per_second),
                     ceiling.source == "maker" ? "from the maker's figure" : ceiling.source);
}

std::string floor_text(const PredictedPhase& phase) {
  return fmt::format("  floor {}, set by the {}; {} read{}\n", format_duration(phase.floor.seconds()),
                     phase.floor.limit(), format_bytes(static_cast<uint64_t>(phase.work.read_bytes)),
                     phase.work.uploaded_bytes > 0
                         ? fmt::format(", {} on no GPU", format_bytes(static_cast<uint64_t>(phase.work.uploaded_bytes)))
                         : "");
}

nlohmann::ordered_json phase_json(const PredictedPhase& phase, size_t tokens) {
  return {{"passes", phase.passes},
          {"seconds", phase.seconds},
          {"tokens_per_second", ratio(tokens, phase.seconds)},
          {"floor_seconds", phase.floor.seconds()},
          {"limit", phase.floor.limit()},
          {"bytes_read", static_cast<uint64_t>(phase.work.read_bytes)},
          {"bytes_uploaded", static_cast<uint64_t>(phase.work.uploaded_bytes)}};
}

std::string batch_text(const BatchPrediction& batch) {
  const MemoryDivision& division = batch.division;
  std::string text = fmt::format(
      "\nPredicted batch of {} request{}, with {} prompt tokens to compute and {} in each reply: {}\n"
      "  {:.3g} tokens/s in all, with {} sequence{} at once{}; {} of the trunk streams from the drives\n",
      batch.shape.requests, batch.shape.requests == 1 ? "" : "s", batch.shape.prompt_tokens, batch.shape.reply_tokens,
      format_duration(batch.seconds()), batch.tokens_per_second(), batch.sequences, batch.sequences == 1 ? "" : "s",
      division.host_states > 0 ? fmt::format(", {} of them in host memory", division.host_states) : "",
      division.trunk.disk_bytes > 0 ? format_bytes(division.trunk.disk_bytes) : "none");
  for (const auto& [name, phase] : {std::pair("prompts", batch.prompts), std::pair("replies", batch.replies)}) {
    if (phase.passes == 0) continue;
    text += fmt::format("Its {}: {}, in {} pass{}\n{}", name, format_duration(phase.seconds), phase.passes,
                        phase.passes == 1 ? "" : "es", floor_text(phase));
  }
  return text;
}

nlohmann::ordered_json batch_json(const BatchPrediction& batch) {
  const BatchShape& shape = batch.shape;
  return {{"requests", shape.requests},
          {"prompt_tokens", shape.prompt_tokens},
          {"reply_tokens", shape.reply_tokens},
          {"sequences", batch.sequences},
          {"host_states", batch.division.host_states},
          {"trunk_disk_bytes", batch.division.trunk.disk_bytes},
          {"seconds", batch.seconds()},
          {"tokens_per_second", batch.tokens_per_second()},
          {"prompts", phase_json(batch.prompts, shape.prompt_tokens)},
          {"replies", phase_json(batch.replies, shape.requests * (shape.reply_tokens - 1))}};
}

std::string machine_text(const Forecast& forecast) {
  if (forecast.machine != nullptr) return fmt::format("{}; nothing is measured", forecast.machine->title);
  if (!forecast.is_elsewhere) return "this one";
  return std::ranges::count(forecast.ceilings, "measured", &SourcedCeiling::source) == 0
             ? "as described"
             : "as described, but each rate marked as measured is this machine's own; --machine names a whole one";
}

}  // namespace

std::string forecast_text(const Forecast& forecast, double line_bytes_per_second) {
  const MemoryPlan& plan = forecast.plan;
  const Prediction& prediction = forecast.prediction;
  const size_t positions = forecast.positions;
  const bool has_gpu = plan.budgets.gpu_bytes.has_value();
  const MemoryDivision division = plan.division_for(positions, 1);
  std::string text = fmt::format(
      "Machine: {}\nModel: {}\nTrunk: {}, {}{}; {} of it streams from the drives\n\n", machine_text(forecast),
      forecast.model_root ? quote_path(*forecast.model_root) : released_name(forecast.family),
      format_bytes(plan.trunk_bytes), name_of(forecast.trunk_form),
      forecast.trunk_form == MatrixForm::kInt8 ? " (inexact)" : "",
      division.trunk.disk_bytes > 0 ? format_bytes(division.trunk.disk_bytes) : "none");
  const auto add_row = [&](const std::string& label, const std::string& host, const std::string& gpu) {
    text += fmt::format("{:<32}{:>9}{}\n", label, host, has_gpu ? fmt::format("{:>10}", gpu) : "");
  };
  add_row(fmt::format("At a context of {}", positions), plan.budgets.gpu_reads_in_place ? "Shared" : "Host", "GPU");
  for (const Part& part : parts_of(plan, division, positions))
    add_row(part.label, format_bytes(part.host_bytes), format_bytes(part.gpu_bytes));
  add_row("Least budget", format_minimum(plan.minimum.host_bytes), format_minimum(plan.minimum.gpu_bytes.value_or(0)));

  for (size_t gpu = 0; gpu < division.side_gpu_cache_slots.size(); ++gpu) {
    text += fmt::format("A further GPU holds {} of the trunk and {} of experts\n",
                        format_bytes(division.trunk.side_gpu_bytes(gpu)),
                        format_bytes(division.side_gpu_cache_slots[gpu] * plan.bytes_per_slot));
  }
  if (forecast.screenshot_bytes) {
    text += fmt::format("An image takes more for a while, at the cache's cost: {} for 1920 x 1080 pixels\n",
                        format_bytes(*forecast.screenshot_bytes));
  }
  text += "\n";
  for (const SourcedCeiling& ceiling : forecast.ceilings) text += ceiling_text(ceiling);
  text += fmt::format("\nPredicted decode: {:.3g} tokens/s, with {:.0f}% cache hits{} on generated routes\n{}",
                      1 / prediction.decode.seconds, 100 * prediction.hit_rate,
                      has_gpu ? fmt::format(" ({:.0f}% on the GPU)", 100 * prediction.gpu_hit_rate) : "",
                      floor_text(prediction.decode));
  if (prediction.drafts > 0) {
    text += fmt::format("Predicted with drafts: {:.3g} tokens/s, with {} a pass at DSpark's published acceptance\n",
                        prediction.drafted_tokens_per_second, prediction.drafts);
  }
  return text +
         fmt::format("Predicted prompt of {} tokens: {}, in {} pass{}\n{}", positions,
                     format_duration(prediction.prompt.seconds), prediction.prompt.passes,
                     prediction.prompt.passes == 1 ? "" : "es", floor_text(prediction.prompt)) +
         group_forecast_text(forecast) + (forecast.batch ? batch_text(*forecast.batch) : "") +
         outlook_text(forecast, line_bytes_per_second);
}

std::string forecast_json(const Forecast& forecast, double line_bytes_per_second) {
  const MemoryPlan& plan = forecast.plan;
  const Prediction& prediction = forecast.prediction;
  const size_t positions = forecast.positions;
  const MemoryDivision division = plan.division_for(positions, 1);
  nlohmann::ordered_json host;
  nlohmann::ordered_json gpu;
  for (const Part& part : parts_of(plan, division, positions)) {
    host[part.key] = part.host_bytes;
    if (plan.budgets.gpu_bytes) gpu[part.key] = part.gpu_bytes;
  }
  host["minimum_bytes"] = plan.minimum.host_bytes;
  if (plan.minimum.gpu_bytes) gpu["minimum_bytes"] = *plan.minimum.gpu_bytes;
  nlohmann::ordered_json rates;
  for (const SourcedCeiling& ceiling : forecast.ceilings)
    rates[ceiling.name] = {{"per_second", ceiling.per_second}, {"source", ceiling.source}};
  nlohmann::ordered_json fields = {
      {"model", forecast.model_root ? forecast.model_root->native() : released_name(forecast.family)},
      {"machine", forecast.machine != nullptr ? forecast.machine->name
                  : forecast.is_elsewhere     ? "described"
                                              : "this"},
      {"exact", forecast.trunk_form != MatrixForm::kInt8},
      {"context", positions},
      {"trunk",
       {{"form", name_of(forecast.trunk_form)},
        {"bytes", plan.trunk_bytes},
        {"host_bytes", division.trunk.host_bytes},
        {"disk_bytes", division.trunk.disk_bytes}}},
      {"shared_memory", plan.budgets.gpu_reads_in_place},
      {"host", host},
      {"gpu", gpu},
      {"screenshot_bytes",
       forecast.screenshot_bytes ? nlohmann::ordered_json(*forecast.screenshot_bytes) : nlohmann::ordered_json()},
      {"further_gpus", further_gpus_json(plan, division)},
      {"rates", rates},
      {"hit_rate", prediction.hit_rate},
      {"gpu_hit_rate", prediction.gpu_hit_rate},
      {"decode", phase_json(prediction.decode, 1)},
      {"drafted_decode", {{"drafts", prediction.drafts}, {"tokens_per_second", prediction.drafted_tokens_per_second}}},
      {"prompt", phase_json(prediction.prompt, positions)},
      {"batch", forecast.batch ? batch_json(*forecast.batch) : nlohmann::ordered_json()}};
  fields.update(outlook_json(forecast, line_bytes_per_second));
  fields.update(group_forecast_json(forecast));
  return json_line(fields);
}

}  // namespace millrace
