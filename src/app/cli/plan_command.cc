// millrace plan.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "app/cli/command_line.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "app/cli/stats_report.h"
#include "base/error.h"
#include "engine/memory_plan.h"
#include "measure/floor.h"
#include "measure/prediction.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/reading/packed_model.h"

namespace millrace {

// A ceiling, and where its figure is from: "given", "measured" or "assumed".
struct SourcedCeiling {
  std::string name;
  double per_second = 0;
  std::string source;
};

struct PlanReport {
  std::optional<std::filesystem::path> model_root;  // None for the released model, planned without its files.
  std::string trunk_form;
  bool is_exact = true;
  size_t positions = 0;
  const MemoryPlan& plan;
  std::vector<SourcedCeiling> ceilings;
  Prediction prediction;

  std::string text() const;
  std::string json() const;
};

namespace {

constexpr const char* kReleasedModelName = "the released Kimi K3";

struct Part {
  const char* label;
  const char* key;
  uint64_t host_bytes = 0;
  uint64_t gpu_bytes = 0;
};

// While decoding at the end of the context. The last is the sum of the others.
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
  parts[0].*backend = plan.trunk_bytes - trunk.streamed_bytes();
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

std::string floor_text(const PredictedPhase& phase) {
  return fmt::format("  floor {}, set by the {}; {} read{}\n", format_duration(phase.floor.seconds()),
                     limit_of(phase.floor), format_bytes(static_cast<uint64_t>(phase.work.read_bytes)),
                     phase.work.uploaded_bytes > 0
                         ? fmt::format(", {} uploaded", format_bytes(static_cast<uint64_t>(phase.work.uploaded_bytes)))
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

}  // namespace

std::string PlanReport::text() const {
  const bool has_gpu = plan.budgets.gpu_bytes.has_value();
  const MemoryDivision division = plan.division_for(positions, 1);
  std::string text = fmt::format("Model: {}\nTrunk: {}, {}{}; {} of it streams from the drives\n\n",
                                 model_root ? quote_path(*model_root) : kReleasedModelName,
                                 format_bytes(plan.trunk_bytes), trunk_form, is_exact ? "" : " (inexact)",
                                 division.trunk.disk_bytes > 0 ? format_bytes(division.trunk.disk_bytes) : "none");
  const auto add_row = [&](const std::string& label, const std::string& host, const std::string& gpu) {
    text += fmt::format("{:<32}{:>9}{}\n", label, host, has_gpu ? fmt::format("{:>10}", gpu) : "");
  };
  add_row(fmt::format("At a context of {}", positions), "Host", "GPU");
  for (const Part& part : parts_of(plan, division, positions))
    add_row(part.label, format_bytes(part.host_bytes), format_bytes(part.gpu_bytes));
  add_row("Least budget", format_minimum(plan.minimum.host_bytes), format_minimum(plan.minimum.gpu_bytes.value_or(0)));

  text += "\n";
  for (const SourcedCeiling& ceiling : ceilings) {
    text += fmt::format("Rate of the {}: {} ({})\n", ceiling.name,
                        ceiling.name == "arithmetic" ? fmt::format("{:.3g} TFLOP/s", ceiling.per_second / 1e12)
                                                     : format_rate(ceiling.per_second),
                        ceiling.source);
  }
  text += fmt::format("\nPredicted decode: {:.3g} tokens/s, with {:.0f}% cache hits{} on generated routes\n{}",
                      1 / prediction.decode.seconds, 100 * prediction.hit_rate,
                      has_gpu ? fmt::format(" ({:.0f}% on the GPU)", 100 * prediction.gpu_hit_rate) : "",
                      floor_text(prediction.decode));
  return text + fmt::format("Predicted prompt of {} tokens: {}, in {} pass{}\n{}", positions,
                            format_duration(prediction.prompt.seconds), prediction.prompt.passes,
                            prediction.prompt.passes == 1 ? "" : "es", floor_text(prediction.prompt));
}

std::string PlanReport::json() const {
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
  return json_line({{"model", model_root ? model_root->native() : kReleasedModelName},
                    {"exact", is_exact},
                    {"context", positions},
                    {"trunk",
                     {{"form", trunk_form},
                      {"bytes", plan.trunk_bytes},
                      {"host_bytes", division.trunk.host_bytes},
                      {"disk_bytes", division.trunk.disk_bytes}}},
                    {"host", host},
                    {"gpu", gpu},
                    {"rates", rates},
                    {"hit_rate", prediction.hit_rate},
                    {"gpu_hit_rate", prediction.gpu_hit_rate},
                    {"decode", phase_json(prediction.decode, 1)},
                    {"prompt", phase_json(prediction.prompt, positions)}});
}

namespace {

constexpr size_t kDefaultPositions = 4096;
// For parts that are neither here nor described: one PCIe 4.0 SSD, and a consumer card in a PCIe 4.0 x16 slot.
constexpr Ceilings kAssumed = {.read_bytes_per_second = 7e9,
                               .memory_bytes_per_second = 900e9,
                               .operations_per_second = 40e12,
                               .link_bytes_per_second = 25e9};

class PlanCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, engine_.model_root);
    default_model_root_ = engine_.model_root;
    declare_memory_budgets(options, engine_);
    declare_cache(options, engine_);
    declare_trunk_form(options, engine_.trunk_matrices);
    declare_drafts(options, engine_.drafts);
    options.flag("--packed", assumes_packs_, "Plan for the trunk as millrace pack would leave it");
    options.whole("--context", positions_, 1, kMaxPositions, "Tokens in the context (default: 4096)");
    options.text("--device", "NAME", engine_.device, "What is measured, as in run (default: auto)");
    options.option("--drive-rates", "RATES", "Each drive's GB/s, such as 13.6,7.1 (default: measured, or else 7)",
                   [this](const std::string& list) { given_.read_bytes_per_second = sum_of(parse_drive_rates(list)); });
    const auto rate = [&](const char* name, double& ceiling, double unit, const char* help) {
      options.option(name, "X", help,
                     [&ceiling, unit](const std::string& text) { ceiling = unit * parse_positive(text, "a rate"); });
    };
    rate("--memory-rate", given_.memory_bytes_per_second, 1e9, "GB/s of the memory of the CPU or GPU that computes");
    rate("--arithmetic-rate", given_.operations_per_second, 1e12, "Its float32 TFLOP/s");
    rate("--link-rate", given_.link_bytes_per_second, 1e9, "GB/s of uploads to the GPU");
    options.flag("--json", json_, "Print one JSON object in place of the text");
  }

  void check() const override {
    if (assumes_packs_ && engine_.trunk_matrices != MatrixForm::kPacked) fail("--packed does not go with that --spine");
  }

  int run() override {
    const InterruptScope interrupts;
    const std::optional<std::filesystem::path> folder = find_model();
    const ModelConfig& config = model_.config;
    const size_t positions = positions_.value_or(std::min(kDefaultPositions, config.max_positions));
    if (positions > config.max_positions)
      fail("{} tokens do not fit the model's context of {}; lower --context", positions, config.max_positions);

    const std::unique_ptr<Backend> backend = make_backend(engine_, usable_cores(), interruption());
    MemoryPlan plan =
        plan_memory(config, model_.catalogue, choose_budgets(backend->link()), engine_.streaming.cache_bytes);
    add_sequences_to(plan, config, model_.catalogue, 1, is_worth_saving_prefixes(config));
    add_drafts_to(plan, model_, engine_.model_root, engine_.drafts, note_on_console);
    plan.rows_per_pass(positions);  // Refuses a context that does not fit, before anything is measured.
    if (given_.link_bytes_per_second > 0 && !plan.budgets.gpu_bytes)
      fail("--link-rate needs a GPU, and none is in use; describe one with --gpu-memory");

    const MatrixForm form = trunk_form(model_.catalogue);
    PlanReport report{folder, std::string(name_of(form)), form != MatrixForm::kInt8, positions, plan};
    const Ceilings ceilings = find_ceilings(*backend, plan.budgets.gpu_bytes.has_value(), report.ceilings);
    console().announce("replaying generated routes");
    report.prediction = predict_speed(config, model_.catalogue, plan, ceilings, positions);
    console().clear_status();
    console().print(json_ ? report.json() : report.text());
    return 0;
  }

 private:
  // Returns its folder, or nothing for the released model. Only a model whose weights are there gets a map.
  std::optional<std::filesystem::path> find_model() {
    const std::filesystem::path& root = engine_.model_root;
    const bool is_released = root == default_model_root_ && is_absent(metadata_folder(root) / "config.json");
    model_.config = is_released ? released_config() : read_config(root);
    try {
      if (!is_released)
        model_ = open_stored_model(
            root,
            {{}, note_on_console, engine_.trunk_matrices, OpenFor::kLook, &interruption(), byte_progress("checking")});
    } catch (const Error& error) {
      note_on_console(fmt::format("planning from config.json alone: {}", error.what()));
    }
    if (!model_.map || assumes_packs_) {
      const bool is_as_shipped = engine_.trunk_matrices == MatrixForm::kPacked && !assumes_packs_;
      model_.catalogue.trunk =
          implied_catalogue(model_.config, is_as_shipped ? MatrixForm::kShipped : engine_.trunk_matrices).trunk;
      if (is_as_shipped && !json_)
        note_on_console("this is the trunk as shipped; --packed plans for it a quarter smaller");
    }
    return is_released ? std::nullopt : std::optional(root);
  }

  // Budgets that this machine cannot give describe another one.
  MemoryBudgets choose_budgets(const Link* link) const {
    bool is_elsewhere = false;
    MemoryBudgets budgets = find_budgets(engine_.memory_bytes, engine_.gpu_memory_bytes, link,
                                         [&](const std::string&) { is_elsewhere = true; });
    if (is_elsewhere && engine_.memory_bytes) budgets.host_bytes = *engine_.memory_bytes;
    if (is_elsewhere && engine_.gpu_memory_bytes) budgets.gpu_bytes = engine_.gpu_memory_bytes;
    return budgets;
  }

  Ceilings find_ceilings(Backend& backend, bool has_gpu, std::vector<SourcedCeiling>& sources) const {
    Ceilings measured;
    const bool lacks_some = given_.memory_bytes_per_second == 0 || given_.operations_per_second == 0 ||
                            (has_gpu && given_.link_bytes_per_second == 0);
    if (lacks_some && has_gpu == (backend.link() != nullptr)) {
      console().announce("measuring this machine");
      measured = measure_ceilings(backend, usable_cores(), interruption(), [](double) {});
    }
    if (given_.read_bytes_per_second == 0 && model_.map) {
      console().announce("measuring the model's drives");
      measured.read_bytes_per_second = measure_model_drives(model_, interruption());
    }
    Ceilings chosen;
    const auto choose = [&](const char* name, double Ceilings::*rate) {
      const char* source = given_.*rate > 0 ? "given" : measured.*rate > 0 ? "measured" : "assumed";
      chosen.*rate = given_.*rate > 0 ? given_.*rate : measured.*rate > 0 ? measured.*rate : kAssumed.*rate;
      sources.push_back({name, chosen.*rate, source});
    };
    choose("drives", &Ceilings::read_bytes_per_second);
    if (has_gpu) choose("link", &Ceilings::link_bytes_per_second);
    choose("memory", &Ceilings::memory_bytes_per_second);
    choose("arithmetic", &Ceilings::operations_per_second);
    return chosen;
  }

  EngineOptions engine_;
  std::filesystem::path default_model_root_;
  bool assumes_packs_ = false;
  std::optional<size_t> positions_;
  Ceilings given_;  // 0 where none was.
  bool json_ = false;
  StoredModel model_;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace millrace
