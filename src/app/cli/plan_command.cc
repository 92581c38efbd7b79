#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "app/cli/plan_report.h"
#include "engine/implied_catalogue.h"
#include "measure/ceilings.h"
#include "measure/model_drives.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/reading/packed_model.h"

namespace millrace {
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
