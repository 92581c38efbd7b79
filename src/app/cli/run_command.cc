#include <array>
#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/group_report.h"
#include "app/cli/group_session.h"
#include "app/cli/image_input.h"
#include "app/cli/output_files.h"
#include "app/cli/prompt_input.h"
#include "app/cli/reply_printer.h"
#include "app/cli/server_client.h"
#include "app/cli/stats_report.h"
#include "app/terminal/console.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

// Raw text seldom comes to a stop token. A chat reply does, so it has no default limit.
constexpr size_t kDefaultRawTokens = 256;

const char* name_of(FinishReason reason) {
  constexpr std::array kNames = {"stop", "length", "interrupted", "error"};
  return kNames.at(static_cast<size_t>(reason));
}

class RunCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    prompt_.declare(options);
    options.option(
        "--image", "FILE", "A picture for the prompt: PNG, JPEG, WebP or GIF (repeatable)",
        [this](const std::string& path) { image_paths_.emplace_back(path); }, Options::Count::kRepeated);
    options.flag("--chat", chat_, "Send the prompt as a user's message");
    options.flag("--special", special_, "Read spellings such as <|open|> in a raw prompt as special tokens");
    options_.declare(options);
    declare_host_seconds(options);
    server_.declare(options);
    options.flag("--json", json_, "Print one JSON object in place of the text");
    options.flag("--layer-profile", layer_profile_, "Report each layer's time on standard error");
    options.text("--logits-out", "FILE", logits_path_, "Write every position's logits as little-endian float32");
    options.text("--router-trace", "FILE", routes_path_, "Write the chosen experts as JSON lines");
    options.text("--events-jsonl", "FILE", events_path_, "Stream each pass's counters as JSON lines");
    options.text("--trace", "FILE", timeline_path_, "Write a timeline that Perfetto opens");
  }

  void check() const override {
    prompt_.check_one_source();
    if (!chat_ &&
        (options_.system || options_.reasoning_effort || options_.thinking_budget_tokens || options_.json_schema))
      fail("--json-schema, --system, --thinking-budget and --reasoning-effort belong to a chat; add --chat");
    if (chat_ && prompt_.ids) fail("--chat needs text, not --prompt-ids; drop one of them");
    if (chat_ && special_) fail("a chat message always stays text; drop --special");
    server_.check(options_, local_option());
  }

  EngineOptions& engine_options() override { return options_.engine; }

  int lead() override {
    if (const std::optional<ServerClient> server = server_.connect(options_, local_option())) return ask(*server);
    // All that can be refused comes before the trunk, which takes a while to load.
    const ModelConfig config = read_installed_config(options_.engine.model_root);
    const std::optional<Tokenizer> loaded = load_tokenizer();
    const Tokenizer* tokenizer = loaded ? &*loaded : nullptr;
    const Images images = ImageInput(options_.engine.model_root, options_.engine.memory_bytes).read_files(image_paths_);
    ChatRequest chat = options_.new_chat();
    GenerationRequest request =
        chat_ ? chat_request(*tokenizer, config, images, chat) : raw_request(tokenizer, images, config.max_positions);
    request.logits_for_prompt = logits_path_.has_value();
    request.computes_whole_prompt = routes_path_.has_value();
    check_prompt(config, request.prompt);
    Outputs outputs = claim_outputs();
    if (timeline_path_) options_.engine.timeline = std::make_shared<Timeline>();
    options_.note_idle_filters(request.sampling);
    options_.engine.drafts.has_raw_text = !chat_;
    options_.keep_prefixes_between_commands(config);
    const WorkStoreOptions store_options = options_.state.store();

    mention_running_server(options_, local_option());
    const InterruptScope interrupts;
    const std::unique_ptr<Engine> engine = open_engine(options_.engine);
    prompt_.refuse_late_input();
    std::optional<WorkStore> store;
    PassRecords records = open_records(std::move(outputs));
    // Those two files must have every pass of the reply.
    if (store_options.folder && !logits_path_ && !routes_path_) {
      records.reply = std::make_unique<ResumableReply>(store.emplace(store_options), *engine, request, options_);
    }
    generate(*engine, request, ReplyPrinter(tokenizer, chat_ ? &chat : nullptr, json_), records);
    prompt_.refuse_late_input();
    return 0;
  }

 private:
  struct Outputs {
    OutputFile logits;
    OutputFile routes;
    OutputFile events;
    OutputFile timeline;
  };

  // The first that the server's API has no counterpart of.
  std::string_view local_option() const {
    const auto options = std::to_array<std::pair<bool, std::string_view>>({
        {json_, "--json"},
        {special_, "--special"},
        {layer_profile_, "--layer-profile"},
        {logits_path_.has_value(), "--logits-out"},
        {routes_path_.has_value(), "--router-trace"},
        {events_path_.has_value(), "--events-jsonl"},
        {timeline_path_.has_value(), "--trace"},
        {!chat_ && !image_paths_.empty(), "--image without --chat"},
    });
    for (const auto& [is_given, name] : options) {
      if (is_given) return name;
    }
    return {};
  }

  int ask(const ServerClient& server) {
    const size_t most_tokens = options_.max_new_tokens.value_or(chat_ ? SIZE_MAX : kDefaultRawTokens);
    const ServedReply reply = chat_ ? server.answer(one_message())
                                    : server.continue_text(prompt_.ids ? nlohmann::json(*prompt_.ids)
                                                                       : nlohmann::json(prompt_.read_with_piped_text()),
                                                           most_tokens);
    if (reply.finish_reason == FinishReason::kInterrupted) throw Cancelled();
    if (reply.finish_reason == FinishReason::kLength)
      explain_cut(reply.tokens, most_tokens, "the server's limit on tokens or memory is reached");
    prompt_.refuse_late_input();
    return 0;
  }

  StoredConversation one_message() {
    StoredConversation conversation;
    options_.join(conversation);
    StoredMessage& message = conversation.messages.emplace_back();
    for (const std::filesystem::path& path : image_paths_) message.images.push_back(store_image(path));
    message.content = read_message();
    return conversation;
  }

  std::string read_message() {
    std::string text = prompt_.read_with_piped_text();
    if (image_paths_.empty() && text.empty()) fail("the prompt is empty; give the message to send");
    return text;
  }

  std::optional<Tokenizer> load_tokenizer() const {
    if (prompt_.ids && is_absent(metadata_folder(options_.engine.model_root) / "tiktoken.model")) return std::nullopt;
    return Tokenizer::load(metadata_folder(options_.engine.model_root));
  }

  Outputs claim_outputs() const {
    OutputFiles outputs(options_.engine.model_root);
    if (prompt_.file) outputs.protect(*prompt_.file, "the prompt file");
    for (const std::filesystem::path& path : image_paths_) outputs.protect(path, "an image");
    return {outputs.claim("--logits-out", logits_path_), outputs.claim("--router-trace", routes_path_),
            outputs.claim("--events-jsonl", events_path_), outputs.claim("--trace", timeline_path_)};
  }

  // Opening empties the files, so this waits until the model has loaded.
  PassRecords open_records(Outputs outputs) const {
    if (auto file = std::move(outputs.timeline).open()) options_.engine.timeline->set_file(std::move(*file));
    return {std::move(outputs.logits).open(), std::move(outputs.routes).open(), std::move(outputs.events).open(),
            options_.engine.timeline};
  }

  GenerationRequest chat_request(const Tokenizer& tokenizer, const ModelConfig& config, const Images& images,
                                 ChatRequest& chat) {
    std::vector<ContentPart>& parts = chat.messages.emplace_back(ChatMessage{Role::kUser}).parts;
    for (const auto& image : images) parts.push_back({.image = image});
    parts.push_back({read_message()});
    return options_.request_for(chat, std::make_shared<GrammarLibrary>(tokenizer), config);
  }

  // `tokenizer` may be null for a prompt of ids.
  GenerationRequest raw_request(const Tokenizer* tokenizer, const Images& images, size_t context_tokens) {
    GenerationRequest request{.max_new_tokens = options_.max_new_tokens.value_or(kDefaultRawTokens),
                              .sampling = options_.sampling.for_raw_text(),
                              .is_raw_text = true,
                              .draft_width = options_.draft_width};
    ChatPrompt prompt =
        prompt_.ids ? place_images(*prompt_.ids, images)
                    : encode_with_images(*tokenizer, prompt_.read_with_piped_text(), special_, images, context_tokens);
    request.prompt = std::move(prompt.ids);
    request.images = std::move(prompt.images);
    if (tokenizer != nullptr) request.stop_tokens = stop_tokens_of(*tokenizer, false);
    return request;
  }

  // Whatever ends the reply, its tokens are printed before anything else can fail.
  void generate(Engine& engine, const GenerationRequest& request, ReplyPrinter printer,
                const PassRecords& records) const {
    PassReporter reporter(engine, printer, records);
    Generation generation;
    std::string failure;
    try {
      Generator generator(engine);
      generation = reporter.generate(generator, request);
    } catch (const GenerationFailed& error) {
      generation = error.so_far();
      failure = error.what();
    }
    printer.finish();
    const nlohmann::ordered_json stats = stats_json(generation.stats, engine.drives());
    if (json_ && (failure.empty() || !generation.ids.empty()))
      print_json(engine, request, generation, printer.message(), failure, stats);
    if (records.events) {
      records.events->append(bytes_of(
          json_line({{"event", "end"}, {"finish_reason", name_of(generation.finish_reason)}, {"stats", stats}})));
    }
    if (records.timeline) records.timeline->close();
    if (!failure.empty()) throw Error(failure);
    if (records.reply) {
      ReplyRecord& record = records.reply->record();
      generation.finish_reason == FinishReason::kInterrupted ? record.drop() : record.erase();
    }

    if (layer_profile_) reporter.print_layer_profile();
    if (options_.stats) print_stats(engine, generation);
    if (generation.finish_reason == FinishReason::kInterrupted) throw Cancelled();
    if (generation.finish_reason != FinishReason::kLength) return;
    const size_t tokens = generation.ids.size();
    explain_cut(tokens, request.max_new_tokens, explain_lack_of_room(engine, request.prompt.size() + tokens));
  }

  void explain_cut(size_t tokens, size_t most_tokens, std::string_view other_cause) const {
    if (tokens < most_tokens) {
      console().note(fmt::format("stopped: {}", other_cause));
    } else if (!options_.max_new_tokens) {
      console().note(fmt::format("stopped after {} tokens; --max-new allows more", tokens));
    }
  }

  void print_json(const Engine& engine, const GenerationRequest& request, const Generation& generation,
                  const ChatMessage& reply, const std::string& failure, const nlohmann::ordered_json& stats) const {
    nlohmann::ordered_json result = {
        {"prompt_ids", unexpanded_ids(request.view())}, {"ids", generation.ids}, {"text", reply.content}};
    if (chat_) result["reasoning"] = reply.reasoning;
    result["finish_reason"] = name_of(generation.finish_reason);
    if (!failure.empty()) result["error"] = failure;
    if (request.sampling.temperature > 0) result["seed"] = request.sampling.seed;
    if (const MatrixForm form = trunk_form(engine.stored().catalogue); form != MatrixForm::kShipped)
      result.update(trunk_form_json(form));
    result["stats"] = stats;
    if (engine.hosts() != nullptr) result["hosts"] = hosts_json(engine.read_counters().hosts);
    console().print(json_line(result));
  }

  PromptInput prompt_;
  std::vector<std::filesystem::path> image_paths_;
  GenerationOptions options_;
  ServerChoice server_;
  bool chat_ = false;
  bool special_ = false;
  bool json_ = false;
  bool layer_profile_ = false;
  std::optional<std::filesystem::path> logits_path_;
  std::optional<std::filesystem::path> routes_path_;
  std::optional<std::filesystem::path> events_path_;
  std::optional<std::filesystem::path> timeline_path_;
};

}  // namespace

std::unique_ptr<Command> make_run_command() { return std::make_unique<RunCommand>(); }

}  // namespace millrace
