// millrace plan.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "app/cli/batch_input.h"
#include "app/cli/command_line.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/group_report.h"
#include "app/cli/group_session.h"
#include "app/cli/served_engine.h"
#include "app/cli/stats_report.h"
#include "base/error.h"
#include "measure/forecast.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

constexpr size_t kMostBatchRequests = 100'000'000;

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

const char* limit_of(const Floor& floor) {
  if (floor.seconds() == floor.read_seconds) return "drives";
  if (floor.seconds() == floor.link_seconds) return "link";
  return floor.seconds() == floor.memory_seconds ? "memory" : "arithmetic";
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
                     ceiling.source);
}

std::string floor_text(const PredictedPhase& phase) {
  return fmt::format("  floor {}, set by the {}; {} read{}\n", format_duration(phase.floor.seconds()),
                     limit_of(phase.floor), format_bytes(static_cast<uint64_t>(phase.work.read_bytes)),
                     phase.work.uploaded_bytes > 0
                         ? fmt::format(", {} on no GPU", format_bytes(static_cast<uint64_t>(phase.work.uploaded_bytes)))
                         : "");
}

nlohmann::ordered_json phase_json(const PredictedPhase& phase, size_t tokens) {
  return {{"passes", phase.passes},
          {"seconds", phase.seconds},
          {"tokens_per_second", ratio(tokens, phase.seconds)},
          {"floor_seconds", phase.floor.seconds()},
          {"limit", limit_of(phase.floor)},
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

std::string forecast_text(const Forecast& forecast) {
  const auto& [model_root, has_weights, form, positions, plan, ceilings, prediction, batch, family, image_bytes, group,
               with_another_host] = forecast;
  const bool has_gpu = plan.budgets.gpu_bytes.has_value();
  const MemoryDivision division = plan.division_for(positions, 1);
  std::string text =
      fmt::format("Model: {}\nTrunk: {}, {}{}; {} of it streams from the drives\n\n",
                  model_root ? quote_path(*model_root) : released_name(family), format_bytes(plan.trunk_bytes),
                  name_of(form), form == MatrixForm::kInt8 ? " (inexact)" : "",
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
  if (image_bytes) {
    text += fmt::format("An image takes more for a while, at the cache's cost: {} for 1920 x 1080 pixels\n",
                        format_bytes(*image_bytes));
  }
  text += "\n";
  for (const SourcedCeiling& ceiling : ceilings) text += ceiling_text(ceiling);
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
         group_forecast_text(forecast) + (batch ? batch_text(*batch) : "");
}

std::string forecast_json(const Forecast& forecast) {
  const auto& [model_root, has_weights, form, positions, plan, ceilings, prediction, batch, family, image_bytes, group,
               with_another_host] = forecast;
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
  for (const SourcedCeiling& ceiling : ceilings)
    rates[ceiling.name] = {{"per_second", ceiling.per_second}, {"source", ceiling.source}};
  nlohmann::ordered_json fields = {
      {"model", model_root ? model_root->native() : released_name(family)},
      {"exact", form != MatrixForm::kInt8},
      {"context", positions},
      {"trunk",
       {{"form", name_of(form)},
        {"bytes", plan.trunk_bytes},
        {"host_bytes", division.trunk.host_bytes},
        {"disk_bytes", division.trunk.disk_bytes}}},
      {"shared_memory", plan.budgets.gpu_reads_in_place},
      {"host", host},
      {"gpu", gpu},
      {"screenshot_bytes", image_bytes ? nlohmann::ordered_json(*image_bytes) : nlohmann::ordered_json()},
      {"further_gpus", further_gpus_json(plan, division)},
      {"rates", rates},
      {"hit_rate", prediction.hit_rate},
      {"gpu_hit_rate", prediction.gpu_hit_rate},
      {"decode", phase_json(prediction.decode, 1)},
      {"drafted_decode", {{"drafts", prediction.drafts}, {"tokens_per_second", prediction.drafted_tokens_per_second}}},
      {"prompt", phase_json(prediction.prompt, positions)},
      {"batch", batch ? batch_json(*batch) : nlohmann::ordered_json()}};
  fields.update(group_forecast_json(forecast));
  return json_line(fields);
}

class PlanCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    declare_model_root(options, engine_.model_root, &engine_.named_family);
    declare_memory_budgets(options, engine_);
    declare_cache(options, engine_);
    declare_trunk_form(options, engine_.trunk_matrices);
    declare_drafts(options, engine_.drafts);
    declare_host_seconds(options);
    options.flag("--packed", request_.assumes_packs, "Plan for the trunk as millrace pack would leave it");
    options.flag("--shared-memory", request_.has_shared_memory,
                 "Plan for a GPU that works within --memory, as a Mac's does");
    options.whole("--context", request_.positions, 1, kMaxPositions, "Tokens in the context (default: 4096)");
    options.text("--batch", "FILE", batch_path_, "Predict how long millrace batch takes for this input");
    options.whole("--batch-requests", batch_requests_, 1, kMostBatchRequests,
                  "Predict a batch of this many prompts, each as long as --context");
    options.whole("--reply-tokens", reply_tokens_, 1, kMaxPositions,
                  "Tokens in each reply of the batch (default: 1000)");
    options.text("--device", "NAMES", engine_.device, "What is measured, as in run (default: auto)");
    options.option(
        "--drive-rates", "RATES", "Each drive's GB/s, such as 13.6,7.1 (default: measured, or else 7)",
        [this](const std::string& list) { request_.given.read_bytes_per_second = sum_of(parse_drive_rates(list)); });
    const auto rate = [&](const char* name, double& ceiling, double unit, const char* help) {
      options.option(name, "X", help,
                     [&ceiling, unit](const std::string& text) { ceiling = unit * parse_positive(text, "a rate"); });
    };
    rate("--memory-rate", request_.given.memory_bytes_per_second, 1e9,
         "GB/s of the memory of the CPU or GPU that computes");
    rate("--arithmetic-rate", request_.given.operations_per_second, 1e12, "Its float32 TFLOP/s");
    rate("--link-rate", request_.given.link_bytes_per_second, 1e9, "GB/s of uploads to the GPU");
    rate("--cpu-memory-rate", request_.given.cpu_memory_bytes_per_second, 1e9,
         "GB/s of the memory of a CPU that helps the GPU");
    rate("--cpu-arithmetic-rate", request_.given.cpu_operations_per_second, 1e12, "Its float32 TFLOP/s");
    options.whole("--hosts", request_.hosts, 1, kMaxHosts, "Plan for this many machines like this one");
    options.option("--network-rate", "GBITS", "Gbit/s of the network between hosts (default: 2.5)",
                   [this](const std::string& text) { request_.network_bytes_per_second = parse_network_rate(text); });
    options.flag("--json", json_, "Print one JSON object in place of the text");
  }

  void check() const override {
    if (request_.assumes_packs && engine_.trunk_matrices != MatrixForm::kPacked)
      fail("--packed does not go with that --spine");
    if (request_.has_shared_memory && engine_.gpu_memory_bytes) fail("--shared-memory does not go with --gpu-memory");
    if (batch_path_ && batch_requests_) fail("--batch does not go with --batch-requests");
    if (reply_tokens_ && !batch_requests_ && !batch_path_) fail("--reply-tokens needs --batch or --batch-requests");
  }

  EngineOptions& engine_options() override { return engine_; }

  int lead() override {
    const InterruptScope interrupts;
    if (engine_.network != nullptr && request_.hosts > 1) fail("mpirun has named the hosts; drop --hosts");
    request_.has_default_root = engine_.model_root == usual_model_root(engine_.named_family);
    if (batch_requests_) request_.batch = BatchShape{.requests = *batch_requests_};
    if (request_.batch && reply_tokens_) request_.batch->reply_tokens = *reply_tokens_;
    if (batch_path_) request_.batch = read_batch();
    // As in millrace batch.
    if (request_.batch && engine_.drafts.mode == DraftMode::kAuto) engine_.drafts.mode = DraftMode::kCopy;
    engine_.notice = note_on_console;
    request_.announce = [](const std::string& activity) { console().announce(activity); };
    request_.checking_progress = byte_progress("checking");
    const Forecast forecast = make_forecast(request_, interruption());
    console().clear_status();
    if (!forecast.has_weights && !json_ && engine_.trunk_matrices == MatrixForm::kPacked && !request_.assumes_packs)
      console().note("this is the trunk as shipped; --packed plans for it a quarter smaller");
    console().print(json_ ? forecast_json(forecast) : forecast_text(forecast));
    return 0;
  }

  double measure_drives(uint64_t expert_bytes) override {
    const double given = request_.given.read_bytes_per_second;
    return given > 0 ? given : GroupCommand::measure_drives(expert_bytes);
  }

 private:
  // A reply counts with its own limit where that is lower.
  BatchShape read_batch() const {
    const ModelConfig config = read_config(engine_.model_root);
    const Tokenizer tokenizer = Tokenizer::load(metadata_folder(engine_.model_root));
    const GenerationOptions options;
    BatchShape shape;
    const size_t usual_tokens = reply_tokens_.value_or(shape.reply_tokens);
    uint64_t reply_tokens = 0;
    for (const BatchRequest& request :
         BatchInput(*batch_path_, options).check(describe_model(options, config, tokenizer, nullptr))) {
      ++shape.requests;
      shape.prompt_tokens += request.prompt_tokens - request.shared_tokens;
      shape.reused_tokens += request.shared_tokens;
      reply_tokens += std::min(usual_tokens, request.most_tokens.value_or(usual_tokens));
    }
    shape.reply_tokens = std::max<uint64_t>(divide_up(reply_tokens, shape.requests), 1);
    return shape;
  }

  ForecastRequest request_;
  EngineOptions& engine_ = request_.engine;

  std::optional<std::filesystem::path> batch_path_;
  std::optional<size_t> batch_requests_;
  std::optional<size_t> reply_tokens_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace millrace
