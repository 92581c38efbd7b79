#include "app/cli/served_engine.h"

#include "app/cli/console.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxSequences = 256;

std::unique_ptr<Engine> open_for_requests(GeneratingEngineOptions& options) {
  options.keep_prefixes();
  options.engine.serves_requests = true;
  const InterruptScope interrupts;
  return open_engine(options.engine);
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

ServedModel describe_model(const GeneratingEngineOptions& options, const ModelConfig& config,
                           const Tokenizer& tokenizer, WorkStore* store) {
  return {options.is_demo ? "millrace-demo" : fmt::format("kimi-{}", release_of(config.family()).short_name),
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
                           const Notice& log, const Notice& status)
    : engine(open_for_requests(options)),
      model(std::move(described)),
      metrics(engine->drives()),
      memory(request_memory_bytes(engine->plan()) - kTranslationScratchBytes),
      queue(*engine, model.grammars, with_options(limits, options), *model.store, memory, metrics, log, status),
      serving{model, queue, *model.store, memory, note_on_console} {
  model.memory = &memory;
  model.context_tokens = std::min(model.max_positions, engine->plan().most_positions());
}

}  // namespace millrace
