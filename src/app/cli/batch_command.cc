#include <future>

#include "app/cli/batch_input.h"
#include "app/cli/batch_output.h"
#include "app/cli/commands.h"
#include "app/cli/group_session.h"
#include "app/cli/output_files.h"
#include "app/cli/served_engine.h"
#include "app/server/batch_run.h"
#include "app/terminal/console.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

constexpr auto kCollectingPause = std::chrono::milliseconds(5);
constexpr double kBatchStatusSeconds = 0.5;

class BatchCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    options.text("input", "FILE", input_path_, "Requests as OpenAI's JSON lines, or a prompt on each line",
                 Options::Count::kRequired);
    options.text("--out", "FILE", output_path_, "The results as JSON lines; the same command goes on with them",
                 Options::Count::kRequired);
    declare_parallel(options, options_.engine);
    options_.declare(options);
    declare_host_seconds(options);
  }

  EngineOptions& engine_options() override { return options_.engine; }

  int lead() override {
    // All that can be refused comes before the trunk, which takes a while to load.
    const ModelConfig config = read_installed_config(options_.engine.model_root);
    const Tokenizer tokenizer = Tokenizer::load(metadata_folder(options_.engine.model_root));
    WorkStore store(options_.state.store());
    const ServedModel model = describe_model(options_, config, tokenizer, &store);
    const BatchInput input(input_path_, options_);
    std::vector<BatchRequest> requests = input.check(model);
    total_ = requests.size();
    BatchOutput output = open_output(input.lines(), model);
    std::erase_if(requests, [&](const BatchRequest& request) { return output.has_answer(request.line); });
    done_ = total_ - requests.size();
    if (done_ > 0) console().note(fmt::format("{} has {} of the {} results", quote_path(output_path_), done_, total_));

    const std::string owner =
        std::string(kBatchKind) + RequestKey({}).add_text(real_path(output_path_).native()).text();
    std::exception_ptr failure;
    try {
      store.put({.id = owner, .need = Need::kUnfinished});
      if (!requests.empty()) compute(model, input, requests, owner, output);
    } catch (...) {
      failure = std::current_exception();
    }
    console().clear_status();
    output.finish();
    if (failure) std::rethrow_exception(failure);
    if (failed_ > 0) {
      fail("{} of the {} requests failed, as {} says; the same command tries them again", failed_, total_,
           quote_path(output_path_));
    }
    store.erase(owner);
    console().note(fmt::format("all {} results are in {}", total_, quote_path(output_path_)));
    return 0;
  }

 private:
  // A result's id is a digest of all that decides it, so a later run knows its own.
  BatchOutput open_output(const BatchLines& lines, const ServedModel& model) {
    OutputFiles outputs(options_.engine.model_root);
    outputs.protect(input_path_, "the input");
    if (std::error_code ignored; std::filesystem::is_regular_file(output_path_, ignored))
      outputs.claim("--out", output_path_);
    const RequestKey shared = RequestKey({})
                                  .add_text(model.identity)
                                  .add_number(options_.max_new_tokens.value_or(SIZE_MAX))
                                  .add_number(options_.thinking_budget_tokens.value_or(SIZE_MAX));
    std::map<std::string, size_t> lines_by_id;
    for (const size_t number : lines.numbers) {
      const std::string digest = RequestKey(shared).add_text(trimmed(lines.text_of(number))).text();
      lines_by_id[ids_[number] = std::string(BatchOutput::kIdStart) + digest] = number;
    }
    return {output_path_, lines_by_id};
  }

  void compute(const ServedModel& model, const BatchInput& input, std::vector<BatchRequest>& requests,
               const std::string& owner, BatchOutput& output) {
    const auto keep_pass_status = [this](const std::string& line) {
      const std::lock_guard lock(mutex_);
      pass_status_ = line;
    };
    // The memory of a drafter with weights holds sequences that gain more.
    DraftMode& drafts = options_.engine.drafts.mode;
    if (drafts == DraftMode::kAuto) drafts = DraftMode::kCopy;
    const InterruptScope interrupts;
    ServedEngine served(
        options_, model, {.max_tokens = options_.max_new_tokens}, [](const std::string&) {}, keep_pass_status);
    const auto is_too_long = [&](const BatchRequest& request) {
      return request.prompt_tokens > served.model.context_tokens;
    };
    if (std::ranges::any_of(requests, is_too_long)) input.check(served.model);
    for (BatchRequest& request : requests) {
      if (options_.max_new_tokens) request.most_tokens = request.most_tokens.value_or(*options_.max_new_tokens);
    }

    const auto on_result = [&](const BatchRequest& request, const std::string& result, bool has_failed) {
      output.add(request.line, result);
      ++done_;
      failed_ += has_failed ? 1 : 0;
    };
    BatchRun batch(served.serving, owner, input.lines(), {requests.begin(), requests.end()},
                   {[this](const BatchRequest& request) { return ids_.at(request.line); }, on_result});
    Cancellation stop;
    std::future<void> collector = std::async(std::launch::async, [&] {
      const std::shared_ptr<void> stopper(nullptr, [&](void*) { stop.request(); });
      collect(batch, served.queue);
    });
    served.queue.run(stop, [] { return nullptr; });
    collector.get();
    if (options_.stats) print_figures(served.metrics.figures());
    interruption().throw_if_requested();
  }

  // While this thread runs the engine, another feeds it.
  void collect(BatchRun& batch, const RequestQueue& queue) {
    for (Stopwatch since_status; !batch.is_done(); std::this_thread::sleep_for(kCollectingPause)) {
      const bool is_over = queue.is_closed() || interruption().requested();
      batch.step(is_over ? 0 : queue.places_for_batches());
      if (is_over) return;
      if (since_status.seconds() < kBatchStatusSeconds) continue;
      since_status = {};
      show_progress(batch);
    }
  }

  void show_progress(const BatchRun& batch) {
    const std::string state = fmt::format("batch: {} of {} done, {} under way", done_, total_, batch.under_way());
    const double pace = batch.tokens_per_second();
    const std::lock_guard lock(mutex_);
    if (const std::optional<double> seconds = batch.seconds_left()) {
      console().show_status(fmt::format("{}, {:.1f} tokens/s, about {} left", state, pace, format_duration(*seconds)));
    } else if (pace == 0 && !pass_status_.empty()) {
      console().show_status(fmt::format("{}; {}", state, pass_status_));
    } else {
      console().show_status(fmt::format("{} ({:.1f} tokens/s so far)", state, pace));
    }
  }

  static void print_figures(const Metrics::Figures& figures) {
    console().note(fmt::format("prompts: {} tokens ({} reused)", figures.prompt_tokens, figures.cached_tokens));
    console().note(fmt::format("replies: {} tokens, with {} passes of {} rows in {}", figures.generated_tokens,
                               figures.passes, figures.rows, format_duration(figures.pass_seconds)));
  }

  GenerationOptions options_;
  std::filesystem::path input_path_;
  std::filesystem::path output_path_;
  std::map<size_t, std::string> ids_;  // By line.
  size_t total_ = 0;
  size_t done_ = 0;
  size_t failed_ = 0;
  std::mutex mutex_;
  std::string pass_status_;
};

}  // namespace

std::unique_ptr<Command> make_batch_command() { return std::make_unique<BatchCommand>(); }

}  // namespace millrace
