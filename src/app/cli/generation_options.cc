#include "app/cli/generation_options.h"

#include <limits>

#include "app/cli/prompt_input.h"
#include "app/terminal/console.h"
#include "base/platform.h"
#include "base/system.h"
#include "base/units.h"
#include "engine/grammar/reply_guide.h"
#include "engine/text/thinking_budget.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxThreads = 1024;
constexpr uint64_t kMaxCount = std::numeric_limits<uint32_t>::max();
constexpr uint64_t kMaxSchemaFileBytes = kMiB;
constexpr double kMaxStoreDays = 36'500;
constexpr size_t kMaxRatedDrives = 16;

// Where it is installed, or else where a build folder has a link to it.
std::filesystem::path find_demo() {
  const std::filesystem::path program_folder = platform::program_path().parent_path();
  const std::filesystem::path installed = (program_folder / MILLRACE_INSTALLED_DEMO).lexically_normal();
  for (const std::filesystem::path& folder : {installed, program_folder / "demo"}) {
    if (!is_absent(folder / "config.json")) return folder;
  }
  fail("the demo model is not in {}; install Millrace again", quote_path(installed));
}

ByteProgress progress_from_first_call(const char* activity) {
  return [activity, show = ByteProgress()](uint64_t done_bytes, uint64_t total_bytes) mutable {
    if (!show) show = byte_progress(activity);
    show(done_bytes, total_bytes);
  };
}

}  // namespace

void declare_trunk_form(Options& options, MatrixForm& trunk_matrices) {
  options.option("--spine", "FORM",
                 "The trunk: auto (the default; packs where there are any), bf16, or the inexact int8",
                 [&trunk_matrices](const std::string& form) {
                   if (form != "auto" && form != "bf16" && form != "int8")
                     fail("{} is not auto, bf16 or int8", quote(form));
                   trunk_matrices = form == "auto"   ? MatrixForm::kPacked
                                    : form == "bf16" ? MatrixForm::kShipped
                                                     : MatrixForm::kInt8;
                 });
}

std::optional<size_t> parse_read_ahead(std::string_view depth) {
  if (depth == "auto") return std::nullopt;
  const std::optional<uint64_t> experts = depth == "off" ? 0 : parse_whole(depth);
  if (!experts || *experts > kMaxCount) fail("{} is not auto, off or a number of experts", quote(depth));
  return experts;
}

double parse_positive(std::string_view text, const char* what) {
  constexpr double kLeast = 1e-6;
  constexpr double kMost = 1e4;
  const std::optional<double> value = parse_real_number(std::string(text));
  if (!value || *value < kLeast || *value > kMost) fail("{} is not {} from {} to {}", quote(text), what, kLeast, kMost);
  return *value;
}

std::vector<double> parse_drive_rates(std::string_view list) {
  std::vector<double> rates;
  for (const std::string_view rate : split_list(list)) rates.push_back(parse_positive(rate, "a rate in GB/s") * 1e9);
  if (rates.size() > kMaxRatedDrives) fail("the limit is {} drives", kMaxRatedDrives);
  return rates;
}

double parse_network_rate(std::string_view text) { return parse_positive(text, "a rate in Gbit/s") * 1e9 / 8; }

void declare_drafts(Options& options, DraftOptions& drafts) {
  drafts.mode = DraftMode::kAuto;
  options.option("--draft", "DRAFTER",
                 "What guesses tokens for K3 to check: auto (the default), off, copy, dspark, qwen or grammar",
                 [&drafts](const std::string& name) { drafts.mode = parse_draft_mode(name); });
}

void declare_cache(Options& options, EngineOptions& engine) {
  options.option("--cache", "SIZE", "Memory for experts, such as 16GB (default: all that is left)",
                 [&engine](const std::string& size) { engine.streaming.cache_bytes = parse_bytes(size); });
}

void declare_mirrors(Options& options, std::vector<std::filesystem::path>& mirrors) {
  options.option(
      "--mirror", "PATH",
      "A folder with copies of shards or Deltafin's expert files, to read from as well (repeatable)",
      [&mirrors](const std::string& path) { mirrors.emplace_back(path); }, Options::Count::kRepeated);
}

void declare_disk_cache(Options& options, std::optional<uint64_t>& size_bytes) {
  options.option("--disk-cache", "SIZE",
                 "Disk space for experts fetched one by one (default: as set up, or what is spare)",
                 [&size_bytes](const std::string& size) { size_bytes = parse_bytes(size); });
}

void declare_memory_budgets(Options& options, EngineOptions& engine) {
  options.option("--memory", "SIZE", "The most memory to use, such as 8G or 7.5GiB (default: what is available)",
                 [&engine](const std::string& size) { engine.memory_bytes = parse_bytes(size); });
  options.option("--gpu-memory", "SIZE", "The most memory to use on each GPU (default: what is free)",
                 [&engine](const std::string& size) { engine.gpu_memory_bytes = parse_bytes(size); });
}

void declare_engine_options(Options& options, EngineOptions& engine) {
  declare_model_root(options, engine.model_root, &engine.named_family);
  options.text("--device", "NAMES", engine.device,
               "What computes: auto (the default), or a list of cpu, cuda, cuda:N, vulkan and vulkan:N");
  options.whole("--threads", engine.threads, 0, kMaxThreads, "Threads that compute (default: one for each core)");
  options.whole("--pass-rows", engine.pass_rows, 0, kMaxCount, "The most rows of a pass (default: as memory allows)");
  declare_mirrors(options, engine.mirrors);
  declare_disk_cache(options, engine.downloads.disk_cache_bytes);
  declare_trunk_form(options, engine.trunk_matrices);
  declare_memory_budgets(options, engine);
  declare_cache(options, engine);
  options.option("--read-ahead", "DEPTH", "Experts to read ahead for a layer: auto (the default), off or a number",
                 [&engine](const std::string& depth) { engine.streaming.read_ahead = parse_read_ahead(depth); });
  engine.notice = note_on_console;
}

void StateOptions::declare_folders(Options& options) {
  options.text("--state-dir", "DIR", folder, "Where prompts' states are saved for reuse (default: your state folder)");
  options.text("--store-dir", "DIR", store_folder,
               "Where replies, conversations and batches are stored (default: your state folder)");
}

void StateOptions::declare(Options& options) {
  declare_folders(options);
  options.option("--store-limit", "SIZE", "The most that finished work takes there; it is remembered (default: 1GB)",
                 [this](const std::string& size) { store_limit_bytes = parse_bytes(size); });
  options.real("--store-days", store_days, 0, kMaxStoreDays,
               "How long finished work is kept after its last use; it is remembered (default: 30)");
}

std::filesystem::path StateOptions::prefix_folder() const {
  return folder ? *folder : user_state_folder() / "prefixes";
}

WorkStoreOptions StateOptions::store() const {
  if (store_folder && !writes_nothing()) make_private_folder(*store_folder);
  WorkStoreOptions options{std::nullopt, store_limit_bytes, store_days, note_on_console};
  try {
    if (!writes_nothing()) options.folder = store_folder ? *store_folder : user_state_folder();
  } catch (const Error& error) {
    console().note(fmt::format("work is not stored on disk: {}", error.what()));
  }
  return options;
}

void GeneratingEngineOptions::declare(Options& options) {
  declare_engine_options(options, engine);
  engine.keeps_usage = true;
  options.action("--demo", "Use the toy model that comes with Millrace", [this, usual_root = engine.model_root] {
    if (engine.named_family) fail("--demo and --model both name a model; drop one of them");
    if (engine.model_root != usual_root) fail("--demo and --model-root both name a model; drop one of them");
    engine.model_root = find_demo();
    is_demo = true;
  });
  declare_drafts(options, engine.drafts);
  options.whole("--draft-width", draft_width, 0, kMaxDraftTokens,
                "Check this many drafts in each pass (default: as many as pay)");
  options.whole("--thinking-budget", thinking_budget_tokens, 0, kMaxCount,
                "End the reasoning after this many tokens, so that the answer follows (default: no limit)");
  state.declare(options);
  options.option("--state-limit", "SIZE",
                 "Disk space for saved prefixes; with 0, requests leave nothing on disk (default: 32GB)",
                 [this](const std::string& size) {
                   state.prefix_limit_bytes = parse_bytes(size);
                   engine.keeps_usage = !state.writes_nothing();
                 });
}

void GeneratingEngineOptions::keep_prefixes() {
  PrefixOptions& prefixes = engine.prefixes.emplace();
  prefixes.folder_limit_bytes = state.prefix_limit_bytes.value_or(kDefaultStateLimitBytes);
  if (state.writes_nothing()) return;
  if (state.folder) make_private_folder(*state.folder);
  try {
    prefixes.folder = state.prefix_folder();
  } catch (const Error& error) {
    console().note(fmt::format("prefixes are not saved on disk: {}", error.what()));
  }
}

void GeneratingEngineOptions::keep_prefixes_between_commands(const ModelConfig& config) {
  if (!state.writes_nothing() && (state.folder || is_worth_saving_prefixes(config))) keep_prefixes();
}

void GenerationOptions::declare(Options& options) {
  GeneratingEngineOptions::declare(options);
  options.option("--system", "TEXT", "The chat's system message", [this](const std::string& text) {
    check_utf8(text, "the text");
    system = text;
  });
  options.option("--reasoning-effort", "LEVEL", "low, high, max (the default), or none for no reasoning",
                 [this](const std::string& effort) {
                   ChatRequest trial;
                   set_reasoning_effort(trial, effort);
                   reasoning_effort = effort;
                 });
  options.option("--json-schema", "FILE", "The answer is JSON that obeys the schema in this file",
                 [this](const std::string& path) {
                   const Json schema = parse_json(read_text_file(path, kMaxSchemaFileBytes), quote_path(path));
                   answer_grammar(Field(schema, "the schema"), Strictness::kStrict);
                   json_schema = spaced_json(schema);
                 });
  options.whole("--max-new", max_new_tokens, 0, kMaxCount,
                "The most tokens to generate (default: 256, or no limit in a chat)");
  options.real("--temperature", sampling.temperature, 0, kMaxTemperature,
               "0 takes the likeliest token (default: the model's own in a chat, and 0 for raw text)");
  options.whole("--top-k", sampling.top_k, 0, kMaxCount, "Sample among this many likeliest tokens");
  options.real("--top-p", sampling.top_p, 0, 1, "Sample among the likeliest tokens that hold this much probability");
  options.real("--min-p", sampling.min_p, 0, 1, "Drop tokens below this share of the likeliest one's probability");
  options.whole("--seed", sampling.seed, 0, std::numeric_limits<uint64_t>::max(),
                "Makes sampling repeatable (default: random)");
  options.flag("--stats", stats, "Report speed and reads on standard error");
}

void GenerationOptions::note_idle_filters(const SamplingOptions& settled) const {
  if (settled.temperature == 0 && (sampling.top_k > 1U || sampling.top_p.value_or(1) < 1 || sampling.min_p > 0)) {
    console().note("--top-k, --top-p and --min-p have no effect on greedy output; add --temperature to sample");
  }
}

void GenerationOptions::join(StoredConversation& conversation) {
  if (system) conversation.system = *system;
  if (reasoning_effort) conversation.effort = *reasoning_effort;
  const auto settle = [](auto& given, auto& stored) { stored = given = given ? given : stored; };
  settle(sampling.temperature, conversation.sampling.temperature);
  settle(sampling.top_k, conversation.sampling.top_k);
  settle(sampling.top_p, conversation.sampling.top_p);
  settle(sampling.min_p, conversation.sampling.min_p);
  settle(sampling.seed, conversation.sampling.seed);
  settle(json_schema, conversation.json_schema);
  settle(max_new_tokens, conversation.max_tokens);
  settle(thinking_budget_tokens, conversation.thinking_budget_tokens);
}

ChatRequest GenerationOptions::new_chat() const {
  ChatRequest chat;
  if (reasoning_effort) set_reasoning_effort(chat, *reasoning_effort);
  if (system) chat.messages.push_back({.role = Role::kSystem, .content = *system});
  return chat;
}

GenerationRequest GenerationOptions::request_for(ChatRequest chat, const std::shared_ptr<GrammarLibrary>& grammars,
                                                 const ModelConfig& config) const {
  const Tokenizer& tokenizer = grammars->tokenizer();
  std::shared_ptr<ReplyGuide> guide;
  if (json_schema) {
    const Json schema = parse_json(*json_schema, "the schema");
    chat.response_format = ResponseFormat::kJsonSchema;
    chat.response_schema = sorted_compact_json(schema);
    const ReplyFormat format{.answer = answer_grammar(Field(schema, "the schema"), Strictness::kStrict),
                             .begins_thinking = chat.thinking};
    guide = std::make_shared<ReplyGuide>(std::make_shared<ReplyFormat>(format), grammars);
  }
  ChatPrompt prompt = encode_marked_chat(tokenizer, chat, config.max_positions);
  GenerationRequest request{.prompt = std::move(prompt.ids),
                            .sampling = sampling.for_chat(config.sampling, false),
                            .stop_tokens = stop_tokens_of(tokenizer, true),
                            .draft_width = draft_width,
                            .prefix_marks = std::move(prompt.marks),
                            .guide = std::move(guide),
                            .shape = prompt.shape,
                            .images = std::move(prompt.images)};
  if (max_new_tokens) request.max_new_tokens = *max_new_tokens;
  if (thinking_budget_tokens && chat.thinking)
    request.forced_token = ThinkingBudget(tokenizer, *thinking_budget_tokens);
  return request;
}

std::string_view explain_lack_of_room(const Engine& engine, size_t tokens) {
  if (tokens > engine.config().max_positions) return "the model's context is full";
  return engine.plan().budgets.gpu_bytes ? "the context has filled the GPU's memory; raise --gpu-memory"
                                         : "the context has filled the memory; raise --memory";
}

std::unique_ptr<Engine> open_engine(const EngineOptions& options) {
  const LongWork loading;
  console().announce("opening the model");
  EngineOptions with_progress = options;
  with_progress.pinning_progress = progress_from_first_call("pinning memory for the GPU");
  with_progress.image_status = [](const std::string& line) {
    line.empty() ? console().clear_status() : console().show_status(line);
  };
  with_progress.sharing_progress = progress_from_first_call("sending the trunk to other hosts");
  with_progress.drafts.progress = progress_from_first_call("loading the drafters");
  std::unique_ptr<Engine> engine = Engine::open(with_progress, interruption(), byte_progress("loading the trunk"));
  if (options.trunk_matrices == MatrixForm::kInt8)
    console().note("the trunk is int8, so the output is inexact; without --spine int8 it is exact");
  console().clear_status();
  return engine;
}

}  // namespace millrace
