// millrace plan.

#include <string>
#include <vector>

#include "app/cli/batch_input.h"
#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/group_session.h"
#include "app/cli/plan_report.h"
#include "app/cli/served_engine.h"
#include "app/terminal/console.h"
#include "base/error.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

constexpr size_t kMostBatchRequests = 100'000'000;

class PlanCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    declare_model_root(options, engine_.model_root, &engine_.named_family);
    std::string names;
    for (const NamedMachine& machine : named_machines())
      names += fmt::format("{}{}", names.empty() ? "" : ", ", machine.name);
    options.option("--machine", "NAME", "Plan for another machine, from its makers' figures: " + names,
                   [this](const std::string& name) { request_.machine = &find_machine(name); });
    options.option("--line-rate", "MBITS", "Mbit/s of your line, for the download's time (default: 300)",
                   [this](const std::string& text) {
                     line_bytes_per_second_ = parse_positive(text, "a rate in Mbit/s") * 1e6 / 8;
                   });
    declare_memory_budgets(options, engine_);
    declare_cache(options, engine_);
    declare_trunk_form(options, engine_.trunk_matrices);
    declare_drafts(options, engine_.drafts);
    declare_host_seconds(options);
    options.flag("--packed", request_.assumes_packs, "Plan for an installed trunk as millrace pack would leave it");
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
    if (request_.machine != nullptr && (request_.has_shared_memory || engine_.device != "auto"))
      fail("--machine has its own processors, so it does not go with --shared-memory or --device");
    if (batch_path_ && batch_requests_) fail("--batch does not go with --batch-requests");
    if (reply_tokens_ && !batch_requests_ && !batch_path_) fail("--reply-tokens needs --batch or --batch-requests");
  }

  EngineOptions& engine_options() override { return engine_; }

  int lead() override {
    const InterruptScope interrupts;
    if (engine_.network != nullptr && request_.hosts > 1) fail("mpirun has named the hosts; drop --hosts");
    if (engine_.network != nullptr && request_.machine != nullptr) fail("mpirun has named the hosts; drop --machine");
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
    console().print(json_ ? forecast_json(forecast, line_bytes_per_second_)
                          : forecast_text(forecast, line_bytes_per_second_));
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
  double line_bytes_per_second_ = 300e6 / 8;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace millrace
