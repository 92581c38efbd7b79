#pragma once

#include <filesystem>
#include <optional>

#include "app/cli/model_options.h"
#include "app/options/command_line.h"
#include "engine/grammar/value_grammar.h"
#include "engine/replies/conversation.h"
#include "engine/scheduler.h"
#include "engine/text/chat_format.h"

// Options that several commands share.
namespace millrace {

inline constexpr uint64_t kDefaultStateLimitBytes = 32'000'000'000;

void declare_trunk_form(Options& options, MatrixForm& trunk_matrices);

// "auto", "off" or a number, as StreamingOptions holds it.
std::optional<size_t> parse_read_ahead(std::string_view depth);

// From 1e-6 to 1e4. An Error says that the text is not `what`.
double parse_positive(std::string_view text, const char* what);
// A list in GB/s, to bytes a second.
std::vector<double> parse_drive_rates(std::string_view list);

// From Gbit/s, to bytes a second.
double parse_network_rate(std::string_view text);

void declare_drafts(Options& options, DraftOptions& drafts);
void declare_cache(Options& options, EngineOptions& engine);
void declare_mirrors(Options& options, std::vector<std::filesystem::path>& mirrors);
void declare_disk_cache(Options& options, std::optional<uint64_t>& size_bytes);
void declare_memory_budgets(Options& options, EngineOptions& engine);
void declare_engine_options(Options& options, EngineOptions& engine);

// Where requests leave their work and their saved prefixes.
struct StateOptions {
  std::optional<std::filesystem::path> folder;  // Of the prefixes.
  std::optional<uint64_t> prefix_limit_bytes;
  std::optional<std::filesystem::path> store_folder;
  std::optional<uint64_t> store_limit_bytes;
  std::optional<double> store_days;

  void declare_folders(Options& options);
  void declare(Options& options);
  bool writes_nothing() const { return prefix_limit_bytes == 0U; }
  // An Error if the user has no home.
  std::filesystem::path prefix_folder() const;
  WorkStoreOptions store() const;
};

// What the commands that generate have in common.
struct GeneratingEngineOptions {
  EngineOptions engine;
  bool is_demo = false;
  std::optional<size_t> draft_width;
  std::optional<size_t> thinking_budget_tokens;
  StateOptions state;

  void declare(Options& options);
  void keep_prefixes();
  // Saves prefixes on disk for later commands. Unless the user names a folder, it does so only for a large model.
  void keep_prefixes_between_commands(const ModelConfig& config);
};

// What `run`, `chat` and `batch` have in common.
struct GenerationOptions : GeneratingEngineOptions {
  SamplingWishes sampling;
  std::optional<size_t> max_new_tokens;
  std::optional<std::string> system;
  std::optional<std::string> reasoning_effort;
  std::optional<std::string> json_schema;  // Its text, which has been checked.
  bool stats = false;

  void declare(Options& options);
  // Says so if a sampling option will have no effect.
  void note_idle_filters(const SamplingOptions& settled) const;
  // Gives both the same reply options. These win over the stored ones.
  void join(StoredConversation& conversation);
  // With the system message, if there is one.
  ChatRequest new_chat() const;
  GenerationRequest request_for(ChatRequest chat, const std::shared_ptr<GrammarLibrary>& grammars,
                                const ModelConfig& config) const;
};

// Why a reply that ended with FinishReason::kLength before its limit of tokens had no more room, with any remedy.
std::string_view explain_lack_of_room(const Engine& engine, size_t tokens);

// Engine::open(), with progress on the console. It stops at Ctrl-C.
std::unique_ptr<Engine> open_engine(const EngineOptions& options);

}  // namespace millrace
