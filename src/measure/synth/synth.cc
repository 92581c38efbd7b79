#include "measure/synth/synth.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <iterator>
#include <map>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/disk_access.h"
#include "base/error.h"
#include "base/file.h"
#include "base/host_memory.h"
#include "base/platform.h"
#include "base/system.h"
#include "base/threads.h"
#include "base/units.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

// The folder that a synthetic checkpoint goes into. Files are written under temporary names and get their own in
// commit(). A record of their sizes and times tells them from a real checkpoint that was later copied over them.
class SynthFolder {
 public:
  // Creates and locks the folder, and checks that it holds nothing but earlier output.
  explicit SynthFolder(std::filesystem::path path, DiskAccess& disk = system_disk());

  // Removes the earlier output, unless even that would leave less than `needed_bytes` free.
  void make_room(uint64_t needed_bytes);

  // The caller syncs the file.
  const PendingFile& create(const std::string& name);
  void write(const std::string& name, std::string_view content);

  void commit();

 private:
  class Lock {
   public:
    explicit Lock(const std::filesystem::path& folder);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    int descriptor_;
  };

  DiskAccess& disk_;
  std::filesystem::path path_;
  Lock lock_;
  std::vector<std::string> earlier_;
  std::map<std::string, PendingFile> created_;
};

std::vector<TensorSpec> shard_tensors(const ModelConfig& config, size_t shard) {
  if (shard == config.layers()) return outer_tensors(config);
  if (shard > config.layers()) {
    std::vector<TensorSpec> tower = all_tower_tensors(released_vision_config(config).tower);
    const char* other_shards = shard == config.layers() + 1 ? "vision_tower." : "mm_projector.";
    std::erase_if(tower, [&](const TensorSpec& tensor) { return tensor.name.starts_with(other_shards); });
    return tower;
  }
  std::vector<TensorSpec> tensors = layer_tensors(config, shard);
  if (shard < config.dense_layers) return tensors;
  const auto parts = expert_tensors(config.moe);
  for (size_t expert = 0; expert < config.moe.experts; ++expert) {
    for (const TensorSpec& part : parts) {
      tensors.push_back({expert_tensor_name(shard, expert, part.name), part.role, part.type, part.shape});
    }
  }
  return tensors;
}

}  // namespace

size_t planned_shard_count(const ModelConfig& config, bool adds_tower) {
  return config.layers() + (adds_tower || config == released_config(config.family()) ? 3 : 1);
}

ShardPlan plan_shard(const ModelConfig& config, size_t shard, bool adds_tower) {
  ShardPlan plan{.file_name = shard_file_name(shard + 1, planned_shard_count(config, adds_tower)),
                 .tensors = shard_tensors(config, shard)};
  // F32, then BF16, then U8, each by name.
  std::sort(plan.tensors.begin(), plan.tensors.end(), [](const TensorSpec& left, const TensorSpec& right) {
    return std::tie(left.type, left.name) < std::tie(right.type, right.name);
  });

  plan.header = std::string(sizeof(uint64_t), '\0') + '{';
  for (const TensorSpec& tensor : plan.tensors) {
    const uint64_t begin = plan.data_bytes;
    plan.data_bytes += tensor.size_bytes();
    fmt::format_to(std::back_inserter(plan.header), R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}},)",
                   tensor.name, dtype_name(tensor.type), fmt::join(tensor.shape, ","), begin, plan.data_bytes);
  }
  plan.header.back() = '}';
  plan.header.resize(round_up(plan.header.size(), sizeof(uint64_t)), ' ');
  const uint64_t json_bytes = plan.header.size() - sizeof(uint64_t);
  std::memcpy(plan.header.data(), &json_bytes, sizeof json_bytes);
  return plan;
}

namespace {

constexpr const char* kConfigName = "config.json";
constexpr const char* kRecordName = ".millrace-synth";
constexpr const char* kRecordHeading = "millrace-synth 1\n";
constexpr const char* kPartialSuffix = ".synth-partial";

// What a system puts into folders by itself.
bool is_system_clutter(std::string_view name) { return name == "lost+found" || name == ".DS_Store"; }

struct stat status_of(const std::filesystem::path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) {
    const int code = errno;
    fail("cannot inspect {}: {}; check its permissions", quote_path(path), describe_errno(code));
  }
  return status;
}

std::string record_line(const std::string& name, const struct stat& status) {
  const timespec modified = platform::modified_time(status);
  return fmt::format("{} {} {}.{:09}\n", name, status.st_size, modified.tv_sec, modified.tv_nsec);
}

std::string read_record(const std::filesystem::path& path) {
  return !is_absent(path) && S_ISREG(status_of(path).st_mode) ? read_text_file(path, kMiB) : "";
}

bool is_own_output(const std::string& name, const struct stat& status, const std::string& record) {
  if (!S_ISREG(status.st_mode)) return false;
  if (name.ends_with(kPartialSuffix)) return true;
  if (!record.starts_with(kRecordHeading)) return false;
  return name == kRecordName || record.find("\n" + record_line(name, status)) != std::string::npos;
}

int open_folder(const std::filesystem::path& path) {
  create_folder(path);
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (const int code = errno; descriptor < 0) {
    fail("cannot open {}: {}; check its permissions", quote_path(path), describe_errno(code));
  }
  return descriptor;
}

}  // namespace

bool is_synthetic(const std::filesystem::path& folder) { return !is_absent(folder / kRecordName); }

SynthFolder::Lock::Lock(const std::filesystem::path& folder) : descriptor_(open_folder(folder)) {
  // A file system without locks is no reason to stop.
  if (try_lock(descriptor_, LockKind::kExclusive).is_refused) {
    ::close(descriptor_);
    fail("another process is writing to {}; wait for it or choose another folder", quote_path(folder));
  }
}

SynthFolder::Lock::~Lock() { ::close(descriptor_); }

namespace {

SynthFolder::SynthFolder(std::filesystem::path path, DiskAccess& disk)
    : disk_(disk), path_(std::move(path)), lock_(path_) {
  const std::string record = read_record(path_ / kRecordName);
  for (const std::string& name : list_folder(path_)) {
    if (is_system_clutter(name)) continue;
    if (!is_own_output(name, status_of(path_ / name), record)) {
      fail("{} holds {}, which synth did not write or which has changed since; choose a new or empty folder",
           quote_path(path_), quote(name));
    }
    earlier_.push_back(name);
  }
}

void SynthFolder::make_room(uint64_t needed_bytes) {
  constexpr uint64_t kStatBlockBytes = 512;
  std::error_code error;
  uint64_t free_bytes = std::filesystem::space(path_, error).available;
  for (const std::string& name : earlier_) free_bytes += status_of(path_ / name).st_blocks * kStatBlockBytes;
  if (!error && free_bytes < needed_bytes) {
    fail("the checkpoint needs {}, but {} has only {} free; free some space, make it smaller or use --sparse",
         format_bytes(needed_bytes), quote_path(path_), format_bytes(free_bytes));
  }
  // In this order, what a kill leaves does not open and is still known as earlier output.
  disk_.remove(path_ / kConfigName);
  for (const std::string& name : earlier_) {
    if (name != kRecordName) disk_.remove(path_ / name);
  }
  disk_.remove(path_ / kRecordName);
  earlier_.clear();
}

const PendingFile& SynthFolder::create(const std::string& name) {
  return created_.try_emplace(name, disk_, path_ / name, path_ / (name + kPartialSuffix)).first->second;
}

void SynthFolder::write(const std::string& name, std::string_view content) {
  const PendingFile& file = create(name);
  file.write(0, bytes_of(content));
  file.sync();
}

void SynthFolder::commit() {
  std::string record = kRecordHeading;
  for (const auto& [name, pending] : created_) record += record_line(name, status_of(pending.file().path()));
  write(kRecordName, record);
  created_.at(kRecordName).publish();
  for (auto& [name, pending] : created_) {
    if (name != kRecordName && name != kConfigName) pending.publish();
  }
  created_.at(kConfigName).publish();
  created_.clear();
}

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

Totals measure_shards(const ModelConfig& config, size_t shards) {
  Totals totals;
  for (size_t shard = 0; shard < shards; ++shard) {
    const ShardPlan plan = plan_shard(config, shard);
    totals.header_bytes += plan.header.size();
    totals.data_bytes += plan.data_bytes;
  }
  return totals;
}

std::vector<std::pair<std::string, std::string>> text_files(const ModelConfig& config, bool has_tower) {
  std::vector<std::pair<std::string, std::string>> files = {{"config.json", format_config(config, has_tower)}};
  if (has_tower) files.emplace_back(kPreprocessorConfigName, format_preprocessor_config(config));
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
  const size_t shards = planned_shard_count(config, options.adds_tower);
  const auto texts = text_files(config, shards > config.layers() + 1);
  SynthFolder output(folder);

  const Totals totals = measure_shards(config, shards);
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
    const ShardPlan plan = plan_shard(config, shard, options.adds_tower);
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
