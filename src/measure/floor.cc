#include "measure/floor.h"

#include <atomic>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "base/units.h"
#include "compute/cpu/kernels.h"

namespace millrace {
namespace {

constexpr size_t kTrialMemoryBytes = kGiB;
constexpr size_t kTaskBytes = 2 * kMiB;
constexpr size_t kUploadPieceBytes = 16 * kMiB;  // About an expert.
constexpr size_t kUploadPieces = 16;

// Every piece goes to the same place, so that this needs little of the backend's memory.
double measure_upload_bytes_per_second(Backend& backend, const HostMemory& memory) {
  const std::unique_ptr<Buffer> destination = backend.allocate(kUploadPieceBytes);
  Link& link = *backend.link();
  link.pin(memory);
  backend.finish();
  const Stopwatch time;
  Fence last;
  for (size_t offset = 0; offset < memory.size_bytes(); offset += kUploadPieceBytes)
    last = link.start_upload(memory.bytes().subspan(offset, kUploadPieceBytes), destination->address(), {});
  link.wait_for(last);
  return static_cast<double>(memory.size_bytes()) / time.seconds();
}

}  // namespace

HostMemory make_trial_memory(ThreadPool& pool) {
  if (available_memory_bytes() < kTrialMemoryBytes)
    fail("measuring memory bandwidth takes {} more than is available; give a smaller --memory, or close other programs",
         format_bytes(kTrialMemoryBytes));
  HostMemory memory(kTrialMemoryBytes);
  pool.for_each(kTrialMemoryBytes / kTaskBytes,
                [&](size_t task, size_t) { std::memset(memory.data() + task * kTaskBytes, 1, kTaskBytes); });
  return memory;
}

double measure_memory_bytes_per_second(ThreadPool& pool, const HostMemory& memory) {
  constexpr size_t kTaskFloats = kTaskBytes / sizeof(float);
  const size_t tasks = memory.size_bytes() / kTaskBytes;
  double best = 0;
  for (const size_t streams : {1, 2, 4, 8}) {
    const Stopwatch time;
    pool.for_each(tasks, [&](size_t task, size_t) {
      supported_kernels().front().saturate_memory(memory.as<float>() + task * kTaskFloats, kTaskFloats, streams);
    });
    best = std::max(best, static_cast<double>(tasks * kTaskBytes) / time.seconds());
  }
  return best;
}

double measure_operations_per_second(ThreadPool& pool) {
  constexpr size_t kTaskIterations = 1'000'000;
  constexpr size_t kTasksPerThread = 20;
  std::atomic<uint64_t> operations = 0;
  const Stopwatch time;
  pool.for_each(kTasksPerThread * pool.size(), [&](size_t, size_t) {
    operations += static_cast<uint64_t>(supported_kernels().front().saturate_arithmetic(kTaskIterations));
  });
  return static_cast<double>(operations) / time.seconds();
}

void raise_to_trial(Ceilings& best, ThreadPool& pool, const HostMemory& memory) {
  best.memory_bytes_per_second = std::max(best.memory_bytes_per_second, measure_memory_bytes_per_second(pool, memory));
  best.operations_per_second = std::max(best.operations_per_second, measure_operations_per_second(pool));
}

Ceilings measure_ceilings(const Processors& processors, const Cancellation& cancellation,
                          const std::function<void(double share_done)>& progress) {
  constexpr size_t kTrials = 3;
  std::map<CardId, Gpu*> cards;
  if (Gpu* gpu = processors.main->gpu()) cards.emplace(gpu->card(), gpu);
  for (const auto& side : processors.side_gpus) cards.emplace(side->gpu()->card(), side->gpu());
  const bool has_link = processors.main->link() != nullptr;
  const bool cpu_computes = cards.empty() || processors.side_cpu;
  ThreadPool pool(cpu_computes ? processors.cpu_threads : 1, cancellation);
  const HostMemory cpu_memory = cpu_computes ? make_trial_memory(pool) : HostMemory(kPageBytes);
  const HostMemory upload_memory(has_link ? kUploadPieces * kUploadPieceBytes : kPageBytes);
  upload_memory.touch();

  Ceilings cpu;
  Ceilings gpus;
  const auto raise = [](double& ceiling, double trial) { ceiling = std::max(ceiling, trial); };
  for (size_t trial = 0; trial < kTrials; ++trial) {
    progress(ratio(trial, kTrials));
    if (cpu_computes) raise_to_trial(cpu, pool, cpu_memory);
    if (cards.empty()) continue;
    Ceilings sum;
    for (const auto& [card, gpu] : cards) {
      sum.memory_bytes_per_second += gpu->measure_memory_bytes_per_second();
      sum.operations_per_second += gpu->measure_operations_per_second();
    }
    raise(gpus.memory_bytes_per_second, sum.memory_bytes_per_second);
    raise(gpus.operations_per_second, sum.operations_per_second);
    if (has_link) raise(gpus.link_bytes_per_second, measure_upload_bytes_per_second(*processors.main, upload_memory));
  }
  gpus.cpu_memory_bytes_per_second = cpu.memory_bytes_per_second;
  gpus.cpu_operations_per_second = cpu.operations_per_second;
  return cards.empty() ? cpu : gpus;
}

uint64_t multiplied_trunk_bytes(const Catalogue& catalogue) {
  uint64_t total = 0;
  for (const auto& [name, tensor] : catalogue.trunk) {
    if (tensor.shape.size() == 2 && name != kEmbeddingTensor) total += tensor.range.size_bytes;
  }
  return total;
}

PassWork pass_work(const ModelConfig& config, size_t passes, size_t context, size_t rows, double expert_bytes,
                   std::optional<uint64_t> trunk_bytes) {
  size_t trunk_weights = 0;
  for (size_t layer = 0; layer < config.layers(); ++layer) {
    for (const TensorSpec& tensor : layer_tensors(config, layer)) {
      if (tensor.shape.size() == 2) trunk_weights += tensor.shape[0] * tensor.shape[1];
    }
  }
  const MoeConfig& moe = config.moe;
  const size_t head_weights = config.vocab_size * config.hidden_width;
  const size_t routed_weights = config.routed_layers() * moe.experts_per_token * 3 * moe.latent_width * moe.inner_width;
  const MlaConfig& mla = config.mla;
  const size_t mla_layers = config.count_layers(AttentionKind::kMla);
  const size_t seen_positions = context + (rows + 1) / 2;  // By the average row.
  const bool chooses = config.indexer && seen_positions > config.indexer->chosen_positions;
  const IndexerConfig indexer = chooses ? *config.indexer : IndexerConfig{.chosen_positions = seen_positions};
  const size_t attention_products =
      mla_layers * (indexer.chosen_positions * mla.heads * (2 * mla.latent_width + mla.shared_key_width) +
                    seen_positions * indexer.heads * indexer.head_width);
  const size_t cached_floats =
      indexer.chosen_positions * (mla.latent_width + mla.shared_key_width) + seen_positions * indexer.head_width;
  const size_t pass_bytes = trunk_bytes.value_or((trunk_weights + head_weights) * sizeof(uint16_t)) +
                            mla_layers * cached_floats * sizeof(float);
  return {.read_bytes = expert_bytes,
          .multiplied_bytes = expert_bytes + static_cast<double>(passes * pass_bytes),
          .operations = 2 * static_cast<double>(rows * (trunk_weights + routed_weights + attention_products) +
                                                passes * head_weights)};
}

const char* Floor::limit() const {
  if (seconds() == read_seconds) return "drives";
  if (seconds() == link_seconds) return "link";
  return seconds() == memory_seconds ? "memory" : "arithmetic";
}

Floor floor_of(const PassWork& work, const Ceilings& ceilings) {
  const double cpu_bytes_per_second =
      std::min(ceilings.cpu_memory_bytes_per_second,
               ratio(ceilings.cpu_operations_per_second * work.multiplied_bytes, work.operations));
  return {work.read_bytes / ceilings.read_bytes_per_second,
          work.multiplied_bytes / (ceilings.memory_bytes_per_second + ceilings.cpu_memory_bytes_per_second),
          work.operations / (ceilings.operations_per_second + ceilings.cpu_operations_per_second),
          ratio(work.uploaded_bytes, ceilings.link_bytes_per_second + cpu_bytes_per_second)};
}

}  // namespace millrace
