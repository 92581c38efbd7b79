#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/random.h"
#include "engine/generator.h"
#include "measure/ceilings.h"
#include "measure/floor.h"
#include "targets.h"

namespace millrace {
namespace {

constexpr size_t kPromptTokens = 128;
constexpr size_t kDecodePasses = 12;

// Counts the experts that the prompt needs.
struct NeededExperts : GenerationObserver {
  size_t count = 0;

  void on_layer(const PassInfo& pass, const LayerReport& report) override {
    std::set<uint32_t> experts;
    for (const Route& route : report.routes) experts.insert(route.expert);
    if (pass.is_prefill()) count += experts.size();
  }
};

Ceilings measure_ceilings(const std::filesystem::path& slice, const ModelConfig& config, size_t threads) {
  std::vector<std::shared_ptr<const File>> files;
  for (const Shard& shard : read_catalogue(slice, config).shards)
    files.push_back(std::make_shared<File>(File::open_uncached(slice / shard.file_name)));
  const std::unique_ptr<Drive> drive = make_drive(files[0]->bypasses_cache());
  ThreadPool pool(threads);
  const HostMemory memory = make_trial_memory(pool);
  Ceilings best;
  for (const ReadPattern pattern : {ReadPattern{512 * kKiB, 32}, ReadPattern{kMiB, 16}, ReadPattern{4 * kMiB, 16}}) {
    best.read_bytes_per_second =
        std::max(best.read_bytes_per_second, measure_read_bytes_per_second(*drive, files, pattern, 4));
    best.memory_bytes_per_second =
        std::max(best.memory_bytes_per_second, measure_memory_bytes_per_second(pool, memory));
    best.operations_per_second = std::max(best.operations_per_second, measure_operations_per_second(pool));
  }
  return best;
}

}  // namespace

void report_slice_targets(const std::filesystem::path& slice, size_t threads) {
  Engine engine({.model_root = slice, .threads = threads, .streaming = {.cache_bytes = 0, .read_ahead = 0}});
  const ModelConfig& config = engine.config();
  const Ceilings ceilings = measure_ceilings(slice, config, threads);
  fmt::print("Random checkpoint, {}\n  Ceilings: disk {}, memory {}, {:.0f} GFLOP/s\n", engine.description(),
             format_rate(ceilings.read_bytes_per_second), format_rate(ceilings.memory_bytes_per_second),
             ceilings.operations_per_second / 1e9);

  GenerationRequest request{.max_new_tokens = kDecodePasses + 1};
  Random random(3);
  for (size_t index = 0; index < kPromptTokens; ++index)
    request.prompt.push_back(static_cast<TokenId>(random.below(config.vocab_size)));
  NeededExperts needed;
  const GenerationStats stats = Generator(engine).generate(request, needed).stats;
  require(stats.decode.passes > 0, "the slice does not stop at once");

  const size_t expert_bytes = expert_layout(config.moe).size_bytes;
  const size_t token_bytes = (config.layers() - config.dense_layers) * config.moe.experts_per_token * expert_bytes;
  const Floor decode = floor_of(pass_work(config, 1, 1, static_cast<double>(token_bytes)), ceilings);
  const double token_seconds = stats.decode.seconds / static_cast<double>(stats.decode.passes);
  fmt::print("  Decode, no cache or read-ahead: {:.3f} s a token (reads {:.3f} s, compute {:.3f} s)\n", token_seconds,
             decode.read_seconds, decode.compute_seconds());
  report_ratio("the speed of reads plus compute", (decode.read_seconds + decode.compute_seconds()) / token_seconds, 1);

  const Floor prompt =
      floor_of(pass_work(config, 1, kPromptTokens, static_cast<double>(needed.count * expert_bytes)), ceilings);
  const uint64_t prompt_reads = stats.prefill.reads.expert_bytes_read / expert_bytes;
  fmt::print("  A {}-token prompt: {:.1f} s (reads {:.1f} s, compute {:.1f} s); {} experts needed, {} read\n",
             kPromptTokens, stats.prefill.seconds, prompt.read_seconds, prompt.compute_seconds(), needed.count,
             prompt_reads);
  report_ratio("the floor", prompt.seconds() / stats.prefill.seconds, 0.55);
}

}  // namespace millrace
