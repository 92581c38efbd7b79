#include "app/cli/served_engine.h"

#include "app/terminal/console.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxSequences = 256;

EngineOptions for_requests(GeneratingEngineOptions& options) {
  options.keep_prefixes();
  options.engine.serves_requests = true;
  return options.engine;
}

QueueLimits with_options(QueueLimits limits, const GeneratingEngineOptions& options) {
  limits.draft_width = options.draft_width;
  limits.thinking_budget_tokens = options.thinking_budget_tokens;
  return limits;
}

}  // namespace

void declare_parallel(Options& options, EngineOptions& engine) {
  engine.sequences = 0;
  options.whole("--parallel", engine.sequences, 1, kMaxSequences,
                "Replies that share each pass (default: by the memory, up to 16, or 256 for a batch)");
}

void declare_api_key(Options& options, std::string& api_key, const std::string& help) {
  api_key = environment_variable("MILLRACE_API_KEY").value_or("");
  options.option("--api-key", "KEY", help + " (default: MILLRACE_API_KEY)", [&api_key](const std::string& key) {
    if (key.empty()) fail("the key is empty; give one, or drop the option");
    api_key = key;
  });
}

std::string served_name(bool is_demo, ModelFamily family) {
  return is_demo ? "millrace-demo" : fmt::format("kimi-{}", release_of(family).short_name);
}

ServedModel describe_model(const GeneratingEngineOptions& options, const ModelConfig& config,
                           const Tokenizer& tokenizer, WorkStore* store) {
  return {served_name(options.is_demo, config.family()),
          tokenizer,
          config.vocab_size,
          config.max_positions,
          config.max_positions,
          config.sampling,
          std::make_shared<GrammarLibrary>(tokenizer),
          store,
          identify_model(config, options.engine.trunk_matrices),
          config.family(),
          std::make_shared<ImageReader>(options.engine.model_root)};
}

ServedEngine::ServedEngine(GeneratingEngineOptions options, ServedModel described, QueueLimits limits,
                           const Notice& log, const Notice& status, EngineSlot::Opener open)
    : model(std::move(described)),
      slot(for_requests(options), std::move(open), metrics),
      memory(request_memory_bytes(slot.capacity()->plan) - kTranslationScratchBytes),
      queue(slot, model.grammars, with_options(limits, options), *model.store, memory, metrics, log, status),
      serving{model, queue, *model.store, memory, note_on_console} {
  model.memory = &memory;
  model.context_tokens = queue.context_tokens();
}

}  // namespace millrace
