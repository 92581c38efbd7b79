#include "measure/prediction.h"

#include <algorithm>
#include <deque>
#include <future>
#include <set>

#include "base/stopwatch.h"
#include "compute/executor/division.h"
#include "engine/batch_plan.h"
#include "measure/drive_rate.h"
#include "measure/route_generator.h"
#include "storage/reading/cache_policy.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {
namespace {

using Files = std::vector<std::shared_ptr<const File>>;

std::vector<Files> expert_files_by_drive(const StoredModel& model) {
  std::vector<std::set<std::shared_ptr<const File>>> found(model.map->drives().size());
  for (const std::vector<ShardRange>& layer : model.catalogue.experts) {
    if (layer.empty()) continue;
    for (const Extent& extent : model.map->extents_of(layer.front())) {
      for (const Home& home : extent.homes) {
        if (!home.file) continue;
        if (home.file->source() == nullptr) {
          found[home.drive].insert(home.file);
        } else if (const auto place = home.file->source()->place_of(home.offset); place && place->offset == 0) {
          found[home.drive].insert(std::make_shared<File>(File::open_uncached(place->path)));
        }
      }
    }
  }
  std::vector<Files> files;
  for (const auto& of_drive : found) {
    if (!of_drive.empty()) files.emplace_back(of_drive.begin(), of_drive.end());
  }
  return files;
}

double measure_drive(const Files& files, ReadPattern pattern, const Cancellation& cancellation) {
  // Long enough to settle, but a small model would only be read over and over from the drive's own cache.
  constexpr double kMaxSeconds = 3;
  constexpr double kMinSeconds = 0.1;
  uint64_t largest_bytes = 0;
  uint64_t total_bytes = 0;
  for (const auto& file : files) {
    largest_bytes = std::max(largest_bytes, file->size_bytes());
    total_bytes += file->size_bytes();
  }
  pattern.read_bytes = std::min<uint64_t>(pattern.read_bytes, round_down(largest_bytes, kPageBytes));
  if (pattern.read_bytes == 0) return 0;
  const double seconds = std::clamp(ratio(total_bytes, kGiB), kMinSeconds, kMaxSeconds);
  return measure_read_bytes_per_second(*make_drive(files.front()->bypasses_cache()), files, pattern, seconds,
                                       cancellation);
}

}  // namespace

double measure_model_drives(const StoredModel& model, const Cancellation& cancellation) {
  const std::vector<Files> drives = expert_files_by_drive(model);
  double best = 0;
  for (const ReadPattern pattern : {ReadPattern{512 * kKiB, 48}, ReadPattern{kMiB, 16}, ReadPattern{4 * kMiB, 16}}) {
    std::vector<std::future<double>> rates;
    rates.reserve(drives.size());
    for (const Files& files : drives)
      rates.push_back(std::async(std::launch::async, measure_drive, files, pattern, std::cref(cancellation)));
    double total = 0;
    for (std::future<double>& rate : rates) total += rate.get();
    best = std::max(best, total);
  }
  return best;
}

double measure_checked_bytes_per_second(const StoredModel& model, const WeightMap& map,
                                        std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation) {
  constexpr double kSeconds = 0.3;
  constexpr size_t kExpertsInFlight = 16;
  const BufferPool buffers(ReadScheduler::buffer_bytes_for(expert_layout(model.config.moe).size_bytes));
  buffers.stock(kExpertsInFlight);
  ReadScheduler scheduler(map, std::move(drives), cancellation);
  std::deque<std::shared_ptr<Fetch>> fetches;
  uint64_t bytes = 0;
  const auto finish_all_but = [&](size_t count) {
    for (; fetches.size() > count; fetches.pop_front()) bytes += scheduler.finish(fetches.front()).bytes.size();
  };
  const Stopwatch time;
  for (const std::vector<ShardRange>& layer : model.catalogue.experts) {
    for (size_t expert = 0; expert < layer.size() && time.seconds() < kSeconds; ++expert) {
      finish_all_but(kExpertsInFlight - 1);
      fetches.push_back(scheduler.start(layer[expert], "an expert", buffers));
    }
  }
  finish_all_but(0);
  return static_cast<double>(bytes) / time.seconds();
}

namespace {

constexpr size_t kReplayedTokens = 512;

// The shares of the ceilings that the engine reaches, from its own benchmarks.
constexpr double kTransferShare = 0.95;
constexpr double kTrunkMemoryShare = 0.9;
constexpr double kCpuExpertMemoryShare = 0.42;  // Its checksum reads it too.
constexpr double kGpuExpertMemoryShare = 0.65;
constexpr double kCpuArithmeticShare = 0.75;
constexpr double kGpuArithmeticShare = 0.55;
// A CPU beside a GPU has short jobs, and checks all that is read.
constexpr double kHelperShare = 0.6;
// Launches, narrow operations and the read-back.
constexpr double kGpuLayerSeconds = 175e-6;
// From a layer's last read to its result, and from the next routes to their first read.
constexpr double kGpuTurnSeconds = 1.3e-3;
// Of what the drives read ahead while the trunk is multiplied, this share is needed.
constexpr double kReadAheadPrecision = 0.65;

// Of decoding into a cache that starts empty, unless it can hold every expert.
double replayed_hit_rate(const ModelConfig& config, RouteGenerator& generator, size_t slots,
                         float eviction_cost_hits = 0) {
  if (slots == 0) return 0;
  if (slots >= config.routed_layers() * config.moe.experts) return 1;
  CachePolicy cache(config, slots, UsageCounts(config));
  cache.set_eviction_cost(eviction_cost_hits);
  size_t needed = 0;
  size_t hits = 0;
  for (size_t position = 0; position < kReplayedTokens; ++position) {
    for (auto layer = static_cast<uint32_t>(config.dense_layers); layer < config.layers(); ++layer) {
      std::vector<ExpertDemand> demands;
      for (const uint32_t expert : generator.routes(layer, position)) {
        demands.push_back({expert, 1});
        hits += cache.contains({layer, expert}) ? 1 : 0;
      }
      needed += demands.size();
      cache.observe(layer, demands, 1);
      for (const ExpertDemand& demand : demands) cache.offer({layer, demand.expert});
    }
  }
  return ratio(hits, needed);
}

void add_phase(PredictedPhase& total, const PredictedPhase& more, size_t times, const Ceilings& ceilings) {
  const auto count = static_cast<double>(times);
  total.passes += times * more.passes;
  total.work.read_bytes += count * more.work.read_bytes;
  total.work.multiplied_bytes += count * more.work.multiplied_bytes;
  total.work.operations += count * more.work.operations;
  total.work.uploaded_bytes += count * more.work.uploaded_bytes;
  total.floor = floor_of(total.work, ceilings);
  total.seconds += count * more.seconds;
}

// The sequences that share a pass, each with an equal part of its rows.
struct PassTexts {
  size_t count = 1;
  size_t on_host = 0;  // Whose states cross the link.
};

class Predictor {
 public:
  Predictor(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan, const Ceilings& ceilings,
            const std::optional<GroupShape>& group = std::nullopt)
      : config_(config),
        trunk_bytes_(multiplied_trunk_bytes(catalogue)),
        plan_(plan),
        ceilings_(ceilings),
        generator_(config, 0) {
    if (group && config.routed_layers() > 0) group_.emplace(config, plan, *group);
  }

  PredictedPhase prompt(size_t saved_positions, size_t positions) {
    const size_t passes = divide_up(positions - saved_positions, plan_.rows_per_pass(positions));
    // The middle pass stands for all.
    const size_t rows = divide_up(positions - saved_positions, passes);
    return phase(passes, (saved_positions + positions - rows) / 2, rows, plan_.division_for(positions, rows).trunk, 0,
                 0);
  }

  Prediction predict(size_t positions, const DraftPlan& drafts) {
    Prediction result;
    result.prompt = prompt(0, positions);

    const MemoryDivision division = plan_.division_for(positions, 1);
    result.hit_rate = replayed_hit_rate(
        config_, generator_,
        division.cache_slots + division.all_gpu_cache_slots() + (group_ ? group_->further_cache_slots() : 0));
    result.gpu_hit_rate = replayed_hit_rate(config_, generator_, division.all_gpu_cache_slots(),
                                            gpu_eviction_cost_hits(division.gpu_cache_slots, division.cache_slots));
    result.decode = phase(1, positions - 1, 1, division.trunk, result.hit_rate, result.gpu_hit_rate);
    result.drafted_tokens_per_second = 1 / result.decode.seconds;
    double tokens = 1;
    for (size_t width = 1; drafts.dspark && width <= std::min(kDsparkRows, drafts.most_tokens); ++width) {
      tokens += std::pow(kUsualDsparkChance, width);
      const double seconds =
          phase(1, positions - 1, 1 + width, division.trunk, result.hit_rate, result.gpu_hit_rate).seconds +
          ratio(drafts.dspark->weight_bytes(), kTrunkMemoryShare * ceilings_.memory_bytes_per_second);
      if (tokens / seconds <= result.drafted_tokens_per_second) continue;
      result.drafts = width;
      result.drafted_tokens_per_second = tokens / seconds;
    }
    return result;
  }

  // The requests run in waves, each of which takes in its prompts and then decodes.
  BatchPrediction predict(const BatchShape& shape) {
    const size_t prompt_tokens = shape.mean_prompt_tokens();
    plan_.rows_per_pass(prompt_tokens + shape.reply_tokens);  // Refuses a context that does not fit.
    const size_t prompt_rows = std::max<size_t>(divide_up(shape.prompt_tokens, shape.requests), 1);
    // Short replies end before passes can take in many more prompts.
    const size_t started =
        std::max<size_t>(divide_up(kRowsWorthTheTrunk * shape.reply_tokens, prompt_rows), plan_.sequences());
    const size_t positions = round_up(prompt_tokens + shape.reply_tokens / 2, kPagePositions);
    size_t sequences =
        choose_batch_sequences(config_, plan_, {std::min(shape.requests, started), positions, shape.prompt_tokens});
    while (sequences > 1 && !plan_.fits(sequences * positions, sequences, sequences)) --sequences;

    BatchPrediction result{shape, sequences, plan_.division_for(sequences * positions, sequences, sequences)};
    add_waves(result, shape.requests / sequences, sequences, prompt_rows, positions);
    if (shape.requests % sequences > 0) add_waves(result, 1, shape.requests % sequences, prompt_rows, positions);
    return result;
  }

 private:
  // `prompt_rows` and `positions` are those of each sequence, the second halfway through its reply.
  void add_waves(BatchPrediction& batch, size_t waves, size_t sequences, size_t prompt_rows, size_t positions) {
    const size_t prompt_tokens = std::max(batch.shape.mean_prompt_tokens(), prompt_rows);
    const size_t prompt_positions = sequences * round_up(prompt_tokens, kPagePositions);
    const size_t all_rows = waves * sequences * prompt_rows;
    const size_t passes =
        divide_up(all_rows, std::min(plan_.rows_per_pass(prompt_positions, sequences), sequences * prompt_rows));
    const size_t rows = divide_up(all_rows, passes);
    const MemoryDivision wide = plan_.division_for(prompt_positions, rows, sequences);
    const size_t texts = divide_up(rows, prompt_rows);
    const size_t context = prompt_tokens - (prompt_rows + rows / texts) / 2;
    add_phase(batch.prompts,
              phase(passes, context, rows, wide.trunk, 0, 0, {texts, texts * wide.host_states / sequences}), 1,
              ceilings_);

    const MemoryDivision division = plan_.division_for(sequences * positions, sequences, sequences);
    // Each text is taken to have an equal part of a cache.
    const auto hit_rate = [&](size_t slots) {
      return std::max(replayed_hit_rate(config_, generator_, slots / sequences), ratio(slots, plan_.terms.most_slots));
    };
    const PredictedPhase decoding =
        phase(batch.shape.reply_tokens - 1, prompt_tokens + batch.shape.reply_tokens / 2, sequences, division.trunk,
              hit_rate(division.cache_slots + division.all_gpu_cache_slots()), hit_rate(division.all_gpu_cache_slots()),
              {sequences, division.host_states});
    add_phase(batch.replies, decoding, waves, ceilings_);
  }

  // The generator treats all layers alike.
  double needed_expert_bytes(size_t rows, size_t texts = 1) {
    const size_t layers = config_.routed_layers();
    std::set<uint32_t> experts;
    for (size_t row = 0; layers > 0 && row < rows && experts.size() < config_.moe.experts; ++row) {
      const size_t position = row % texts * RouteGenerator::kTextPositions + row / texts;
      for (const uint32_t expert : generator_.routes(config_.dense_layers, position)) experts.insert(expert);
    }
    return static_cast<double>(layers * experts.size() * expert_layout(config_.moe).size_bytes);
  }

  // What the CPU and the link take for the weights that are on no GPU.
  struct HostSeconds {
    double cpu_trunk = 0;
    double experts = 0;
    double all = 0;
  };

  HostSeconds host_seconds(const TrunkLayout& trunk, HostWork work) const {
    const double link_rate = kTransferShare * ceilings_.link_bytes_per_second;
    for (const TrunkTile& tile : trunk.tiles) work.add(plan_.terms.wide[tile.matrix], tile.rows);
    const double all_bytes = work.exposed_bytes + work.hidden_bytes + work.expert_bytes;
    if (!plan_.extras.helpers.has_cpu || work.rows > kMostCpuRows)
      return {0, ratio(work.expert_bytes, ceilings_.link_bytes_per_second), all_bytes / link_rate};
    const HostRates rates{ceilings_.link_bytes_per_second,
                          kHelperShare * kTrunkMemoryShare * ceilings_.cpu_memory_bytes_per_second,
                          kHelperShare * kCpuExpertMemoryShare * ceilings_.cpu_memory_bytes_per_second,
                          kHelperShare * kCpuArithmeticShare * ceilings_.cpu_operations_per_second};
    const UploadShares shares = choose_upload_shares(work, rates);
    const double cpu_bytes = (1 - shares.exposed) * work.exposed_bytes + (1 - shares.hidden) * work.hidden_bytes;
    const double expert_rate = link_rate + 1 / rates.cpu_expert_seconds(1, std::lround(work.expert_rows));
    const double link_trunk_seconds = (all_bytes - work.expert_bytes - cpu_bytes) / link_rate;
    const double cpu_trunk_seconds = rates.cpu_trunk_seconds(cpu_bytes, work.rows);
    // The experts go to whichever is free, so both end together unless the trunk alone takes one of them longer.
    const double even_seconds =
        (work.expert_bytes + link_trunk_seconds * link_rate + cpu_trunk_seconds * (expert_rate - link_rate)) /
        expert_rate;
    return {cpu_trunk_seconds, work.expert_bytes / expert_rate,
            std::max({even_seconds, link_trunk_seconds, cpu_trunk_seconds})};
  }

  PredictedPhase phase(size_t passes, size_t context, size_t rows, const TrunkLayout& trunk, double hit_rate,
                       double gpu_hit_rate, PassTexts texts = {}) {
    const bool has_link = plan_.budgets.gpu_bytes.has_value();
    const double expert_bytes = needed_expert_bytes(rows, texts.count);
    const GroupPass group =
        group_ ? group_->pass(generator_, rows, hit_rate) : GroupPass{ceilings_.read_bytes_per_second};
    const auto trunk_read_bytes =
        static_cast<double>(trunk.disk_bytes - std::min(trunk.disk_bytes, group.remote_trunk_bytes));
    Ceilings ceilings = ceilings_;
    ceilings.read_bytes_per_second = group.read_bytes_per_second;
    // Each text has its own context and logits, and all share the weights.
    const PassWork of_text = pass_work(config_, 1, context, rows / texts.count, 0, 0);
    PassWork work{.multiplied_bytes = expert_bytes + static_cast<double>(trunk_bytes_) +
                                      static_cast<double>(texts.count) * of_text.multiplied_bytes,
                  .operations = ratio(rows, rows / texts.count) * of_text.operations};
    const auto state_bytes = static_cast<double>(texts.on_host * plan_.bytes_per_state);
    const double state_seconds = ratio(state_bytes, kTransferShare * ceilings_.link_bytes_per_second);
    work.read_bytes = expert_bytes * (1 - hit_rate) + trunk_read_bytes;
    if (has_link)
      work.uploaded_bytes =
          expert_bytes * (1 - gpu_hit_rate) + static_cast<double>(trunk.streamed_bytes()) + state_bytes;
    const Floor floor = floor_of(work, ceilings);
    const HostWork experts{
        .rows = rows,
        .expert_bytes = group.first_share * expert_bytes * (1 - gpu_hit_rate),
        .expert_rows = std::max(ratio(static_cast<double>(rows) * needed_expert_bytes(1), expert_bytes), 1.0),
        .read_seconds = floor.read_seconds};
    const HostSeconds host = has_link ? host_seconds(trunk, experts) : HostSeconds();
    const double fetch_seconds = std::max(expert_bytes * (1 - hit_rate) / ceilings.read_bytes_per_second, host.experts);

    const bool is_gpu = plan_.budgets.has_gpu();
    const double operation_rate =
        (is_gpu ? kGpuArithmeticShare : kCpuArithmeticShare) * ceilings_.operations_per_second;
    const double expert_operations = kOperationsPerExpertByte * static_cast<double>(rows) * needed_expert_bytes(1);
    const double expert_seconds =
        group.first_share * std::max(expert_bytes / ((is_gpu ? kGpuExpertMemoryShare : kCpuExpertMemoryShare) *
                                                     ceilings_.memory_bytes_per_second),
                                     expert_operations / operation_rate);
    const double layer_seconds = !is_gpu ? 0 : kGpuLayerSeconds + (fetch_seconds > 0 ? kGpuTurnSeconds : 0);
    const double trunk_seconds =
        std::max((work.multiplied_bytes - expert_bytes) / (kTrunkMemoryShare * ceilings_.memory_bytes_per_second),
                 (work.operations - expert_operations) / operation_rate) +
        host.cpu_trunk + state_seconds + layer_seconds * static_cast<double>(config_.layers());
    // The trunk's tiles are known in advance, so they overlap everything. Experts are multiplied as they are fetched.
    const double fetch_seconds_left = fetch_seconds - kReadAheadPrecision * std::min(fetch_seconds, trunk_seconds);
    // Only the first host reads the trunk.
    const double read_seconds = std::max(floor.read_seconds, trunk_read_bytes / ceilings_.read_bytes_per_second);
    const double seconds =
        group.exposed_network_seconds + std::max({read_seconds / kTransferShare, host.all + state_seconds,
                                                  trunk_seconds + std::max(expert_seconds, fetch_seconds_left)});

    const auto count = static_cast<double>(passes);
    const PassWork total{count * work.read_bytes, count * work.multiplied_bytes, count * work.operations,
                         count * work.uploaded_bytes};
    return {passes,
            total,
            floor_of(total, ceilings),
            count * seconds,
            count * group.network_bytes,
            count * group.network_seconds,
            count * trunk_seconds};
  }

  const ModelConfig& config_;
  uint64_t trunk_bytes_;
  const MemoryPlan& plan_;
  const Ceilings& ceilings_;
  RouteGenerator generator_;
  std::optional<GroupModel> group_;
};

}  // namespace

Prediction predict_speed(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan,
                         const Ceilings& ceilings, size_t positions, const DraftPlan& drafts,
                         const std::optional<GroupShape>& group) {
  return Predictor(config, catalogue, plan, ceilings, group).predict(positions, drafts);
}

PredictedPhase predict_prompt(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan,
                              const Ceilings& ceilings, size_t saved_positions, size_t positions) {
  return Predictor(config, catalogue, plan, ceilings).prompt(saved_positions, positions);
}

BatchPrediction predict_batch(const ModelConfig& config, const Catalogue& catalogue, const MemoryPlan& plan,
                              const Ceilings& ceilings, const BatchShape& shape) {
  require(shape.requests > 0 && shape.reply_tokens > 0, "a batch has requests and replies");
  return Predictor(config, catalogue, plan, ceilings).predict(shape);
}

}  // namespace millrace
