#include "measure/synth/synth.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/system.h"
#include "base/thread_pool.h"
#include "measure/synth/synth_folder.h"
#include "measure/synth/synth_plan.h"
#include "measure/synth/synth_text.h"
#include "measure/synth/synth_weights.h"

namespace millrace {
namespace {

// About twice this much is in the page cache at any time.
constexpr uint64_t kBatchBytes = 128 * kMiB;
// A few threads outrun any drive.
constexpr size_t kMaxThreads = 8;

struct Piece {
  const TensorSpec* tensor = nullptr;
  uint64_t tensor_offset = 0;
  uint64_t size_bytes = 0;
};

// Neighbouring pieces that go out in one write.
struct Run {
  uint64_t file_offset = 0;
  uint64_t size_bytes = 0;
  std::vector<Piece> pieces;
};

class ShardWriter {
 public:
  ShardWriter(const SynthOptions& options, const ByteProgress& progress, uint64_t total_bytes)
      : options_(options),
        progress_(progress),
        total_bytes_(total_bytes),
        threads_(std::min(usable_cores(), kMaxThreads)),
        buffers_(threads_.size() * kSynthPieceBytes) {}

  void write(const PendingFile& file, const ShardPlan& plan) {
    file.write(0, bytes_of(plan.header));
    if (options_.sparse) {
      file.file().resize(plan.header.size() + plan.data_bytes);
    } else {
      write_tensors(file, plan);
    }
    file.sync();
    advance(plan.header.size());
  }

 private:
  void advance(uint64_t bytes) {
    done_bytes_ += bytes;
    if (progress_) progress_(done_bytes_, total_bytes_);
  }

  void write_tensors(const PendingFile& file, const ShardPlan& plan) {
    std::vector<Run> batch;
    uint64_t file_offset = plan.header.size();
    for (const TensorSpec& tensor : plan.tensors) {
      for (uint64_t offset = 0; offset < tensor.size_bytes(); offset += kSynthPieceBytes) {
        const uint64_t size_bytes = std::min(kSynthPieceBytes, tensor.size_bytes() - offset);
        if (!batch.empty() && file_offset - batch.front().file_offset >= kBatchBytes) {
          write_batch(file, std::exchange(batch, {}));
        }
        if (batch.empty() || batch.back().size_bytes + size_bytes > kSynthPieceBytes) batch.push_back({file_offset});
        batch.back().pieces.push_back({&tensor, offset, size_bytes});
        batch.back().size_bytes += size_bytes;
        file_offset += size_bytes;
      }
    }
    write_batch(file, batch);
  }

  void write_batch(const PendingFile& file, const std::vector<Run>& batch) {
    const uint64_t batch_bytes = batch.back().file_offset + batch.back().size_bytes - batch.front().file_offset;
    // One task waits for the drive to take the batch before, while the others make this one.
    const size_t flushes = batch.front().file_offset >= kBatchBytes ? 1 : 0;
    threads_.for_each(flushes + batch.size(), [&](size_t task, size_t worker) {
      if (task < flushes) return file.sync();
      const Run& run = batch[task - flushes];
      const std::span buffer = buffers_.bytes().subspan(worker * kSynthPieceBytes, run.size_bytes);
      size_t filled = 0;
      for (const Piece& piece : run.pieces) {
        generate_weights(options_.config, options_.seed, *piece.tensor, piece.tensor_offset,
                         buffer.subspan(filled, piece.size_bytes));
        filled += piece.size_bytes;
      }
      file.write(run.file_offset, buffer);
    });
    advance(batch_bytes);
  }

  const SynthOptions& options_;
  const ByteProgress& progress_;
  uint64_t total_bytes_;
  uint64_t done_bytes_ = 0;
  ThreadPool threads_;
  HostMemory buffers_;
};

struct Totals {
  uint64_t header_bytes = 0;
  uint64_t data_bytes = 0;
};

Totals measure_shards(const ModelConfig& config) {
  Totals totals;
  for (size_t shard = 0; shard < planned_shard_count(config); ++shard) {
    const ShardPlan plan = plan_shard(config, shard);
    totals.header_bytes += plan.header.size();
    totals.data_bytes += plan.data_bytes;
  }
  return totals;
}

std::vector<std::pair<std::string, std::string>> text_files(const ModelConfig& config) {
  std::vector<std::pair<std::string, std::string>> files = {{"config.json", format_config(config)}};
  parse_config(files.front().second, "the config to synthesize");
  files.emplace_back("generation_config.json", format_generation_config(config));
  if (config.vocab_size >= kMinTokenizerVocabSize) {
    files.emplace_back("tiktoken.model", format_tiktoken_model(config.vocab_size));
    files.emplace_back("tokenizer_config.json", format_tokenizer_config(config.vocab_size));
  }
  return files;
}

std::string index_entries(const ShardPlan& plan, bool is_last) {
  std::string text;
  for (const TensorSpec& tensor : plan.tensors) {
    const bool ends_list = is_last && &tensor == &plan.tensors.back();
    text += fmt::format("    \"{}\": \"{}\"{}\n", tensor.name, plan.file_name, ends_list ? "" : ",");
  }
  return text;
}

void check_count(const char* what, size_t count, size_t lowest, size_t highest) {
  if (count >= lowest && count <= highest) return;
  fail("cannot make a checkpoint with {} {}; choose from {} to {}", count, what, lowest, highest);
}

}  // namespace

void synthesize_checkpoint(const std::filesystem::path& folder, const SynthOptions& options,
                           const ByteProgress& progress) {
  const ModelConfig& config = options.config;
  const auto texts = text_files(config);
  SynthFolder output(folder);

  const Totals totals = measure_shards(config);
  const size_t shards = planned_shard_count(config);
  const uint64_t shard_bytes = totals.header_bytes + (options.sparse ? 0 : totals.data_bytes);
  // The index is smaller than the headers, and each file may end in a partly used block.
  uint64_t needed_bytes = shard_bytes + totals.header_bytes + (shards + texts.size()) * 64 * kKiB;
  for (const auto& [name, content] : texts) needed_bytes += content.size();
  output.make_room(needed_bytes);

  for (const auto& [name, content] : texts) output.write(name, content);
  const File& index = output.create("model.safetensors.index.json").file();
  index.append(bytes_of(
      fmt::format("{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{\n", totals.data_bytes)));
  ShardWriter writer(options, progress, shard_bytes);
  for (size_t shard = 0; shard < shards; ++shard) {
    const ShardPlan plan = plan_shard(config, shard);
    writer.write(output.create(plan.file_name), plan);
    index.append(bytes_of(index_entries(plan, shard + 1 == shards)));
  }
  index.append(bytes_of("  }\n}"));
  index.sync();
  output.commit();
}

ModelConfig resized_config(ModelConfig base, size_t layers, size_t experts, size_t vocab_size) {
  check_count("layers", layers, 1, kMaxLayers);
  check_count("experts", experts, 1, kMaxExperts);
  check_count("tokens in its vocabulary", vocab_size, kMinTokenizerVocabSize, kMaxVocabSize);
  base.attention = released_attention(layers);
  base.dense_layers = std::min(base.dense_layers, layers);
  base.moe.experts = experts;
  base.moe.experts_per_token = std::min(base.moe.experts_per_token, experts);
  base.vocab_size = vocab_size;
  base.stop_tokens = {end_of_message_token(vocab_size)};
  return base;
}

}  // namespace millrace
