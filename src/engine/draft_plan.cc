#include "engine/draft_plan.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "engine/drafts/drafter.h"
#include "engine/drafts/dspark.h"
#include "engine/drafts/qwen_drafter.h"
#include "engine/drafts/speculator.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/reading/downloading_map.h"

namespace millrace {
namespace {

// The rows that drafts need may take this share of the memory that could go to the trunk or a cache.
constexpr uint64_t kSpareBytesPerRowByte = 8;
// Qwen's tables, and its tokenizer.json while that is parsed.
constexpr uint64_t kQwenHostBytesPerToken = 640;

constexpr double kUsualQwenChance = 0.65;
// What a byte costs beside one that is read from the drives.
constexpr double kUploadedByteCost = 0.6;
constexpr double kResidentByteCost = 0.05;

const char* name_of(DraftModel drafter) {
  constexpr std::array kNames = {"dspark", "qwen-0.6b", "qwen-1.7b"};
  return kNames.at(static_cast<size_t>(drafter));
}

void note_left_out(const Notice& notice, DraftModel drafter, std::string_view reason) {
  if (notice) notice(fmt::format("the drafter {} is left out: {}", name_of(drafter), reason));
}

uint64_t provisional_bytes_per_row(const ModelConfig& config) {
  return config.count_layers(AttentionKind::kKda) * KdaWeights{config.kda.heads, config.kda.head_width}.input_width() *
         sizeof(float);
}

// Through the published hit rates: 54%, 65% and 77% with 3, 6 and 12 positions' experts.
double usual_hit_rate(double cached_positions) {
  return std::min(0.54 * std::pow(cached_positions / 3, cached_positions < 3 ? 0.7 : 0.25), 1.0);
}

// Tokens for each byte's worth of time, at the best width.
double usual_speed(const ModelConfig& config, const MemoryPlan& plan, double draft_chance) {
  const size_t experts_per_row = config.routed_layers() * config.moe.experts_per_token;
  const double missed_bytes =
      static_cast<double>(experts_per_row * plan.bytes_per_slot) *
      (1 - usual_hit_rate(ratio(plan.cache_slots + plan.all_gpu_cache_slots(), experts_per_row)));
  const double trunk_bytes = static_cast<double>(plan.trunk.disk_bytes) +
                             kUploadedByteCost * static_cast<double>(plan.trunk.host_bytes) +
                             kResidentByteCost * static_cast<double>(plan.trunk_bytes);
  double best = 0;
  double tokens = 0;
  for (size_t width = 0; width <= kDsparkRows; ++width) {
    tokens += std::pow(draft_chance, width);
    const double distinct = distinct_experts(config.moe, width + 1, kReleasedRouteSpread);
    best = std::max(best, tokens / (trunk_bytes + missed_bytes * distinct));
  }
  return best;
}

class DraftPlanner {
 public:
  DraftPlanner(MemoryPlan& memory, const StoredModel& model, const DraftOptions& options, const Notice& notice,
               DraftPlan& drafts)
      : memory_(memory), model_(model), options_(options), notice_(notice), drafts_(drafts) {}

  void plan() {
    if (is_auto() && !options_.others_have_missing_experts && model_.downloads &&
        !model_.downloads->missing_experts().empty())
      return;  // A wrong draft would download its experts.
    reserve_rows();
    if (drafts_.most_tokens == 0) {
      if (!is_auto() && notice_) notice_("no memory is left for drafts, so K3 runs alone; raise --memory");
      return;
    }
    drafts_.copies = wants(DraftMode::kCopy);
    if (wants(DraftMode::kDspark)) consider(DraftModel::kDspark);
    if (options_.mode == DraftMode::kQwen && !options_.has_raw_text && notice_)
      notice_("Qwen drafts only raw text, so K3 runs alone; use --draft auto in a chat");
    if (!wants(DraftMode::kQwen) || !options_.has_raw_text) return;
    const bool has_large = !is_absent(drafter_folder(drafts_.model_root, DraftModel::kLargeQwen));
    if (!has_large || !is_absent(drafter_folder(drafts_.model_root, DraftModel::kSmallQwen)))
      consider(DraftModel::kSmallQwen);
    if (has_large) consider(DraftModel::kLargeQwen);
  }

 private:
  bool is_auto() const { return options_.mode == DraftMode::kAuto; }
  bool wants(DraftMode mode) const { return is_auto() || options_.mode == mode; }

  std::optional<MemoryPlan> with(const MemoryExtras& more) const {
    MemoryExtras extras = memory_.extras;
    extras.host_bytes += more.host_bytes;
    extras.backend_bytes += more.backend_bytes;
    extras.bytes_per_sequence += more.bytes_per_sequence;
    // A saved state holds that too.
    if (extras.prefix_bytes > 0) extras.prefix_bytes += more.bytes_per_sequence;
    extras.bytes_per_position += more.bytes_per_position;
    extras.bytes_per_row += more.bytes_per_row;
    try {
      return plan_memory(model_.config, model_.catalogue, memory_.budgets, memory_.cache_bytes, extras);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  // Sets memory aside for the drafts' rows, but never so much that a trunk that fits would have to stream.
  void reserve_rows() {
    const MemoryPlan::Terms& terms = memory_.terms;
    const uint64_t needed_bytes =
        memory_.flexible_bytes + (memory_.trunk.tiles.empty() ? terms.wide_bytes : terms.backend_ring_bytes);
    const uint64_t spare_bytes = terms.backend_room_bytes - std::min(terms.backend_room_bytes, needed_bytes);
    const uint64_t row_bytes = std::max<uint64_t>(provisional_bytes_per_row(model_.config), 1);
    const size_t rows = std::min<uint64_t>(spare_bytes / kSpareBytesPerRowByte / row_bytes, kMaxDraftTokens);
    if (const auto planned = with({.backend_bytes = rows * row_bytes})) {
      memory_ = *planned;
      drafts_.most_tokens = rows;
    }
  }

  void consider(DraftModel drafter) {
    const std::filesystem::path folder = drafter_folder(drafts_.model_root, drafter);
    const bool is_dspark = drafter == DraftModel::kDspark;
    if (is_absent(folder) && !(is_dspark && options_.synthetic_dspark)) {
      if (is_auto()) return;
      return note_left_out(notice_, drafter,
                           fmt::format("it is not installed; run millrace setup-{}", is_dspark ? "dspark" : "qwen"));
    }
    try {
      if (is_dspark) return add_dspark(folder);
      const QwenConfig config = read_qwen_config(folder);
      take({.host_bytes = kQwenHostBytesPerToken * config.vocab_size, .backend_bytes = QwenModel::memory_bytes(config)},
           kUsualQwenChance);
      drafts_.qwens.emplace_back(drafter, config);
    } catch (const Error& error) {
      note_left_out(notice_, drafter, error.what());
    }
  }

  void add_dspark(const std::filesystem::path& folder) {
    const DsparkConfig config =
        options_.synthetic_dspark ? dspark_config_for(model_.config) : read_dspark_config(folder, model_.config);
    take({.backend_bytes = Dspark::fixed_bytes(config),
          .bytes_per_sequence = recent_shape_of(config).memory_bytes(),
          .bytes_per_position = config.window ? 0 : config.layers * config.entry_width() * sizeof(float),
          .bytes_per_row = config.hidden_width * sizeof(float)},
         kUsualDsparkChance);
    drafts_.dspark = config;
  }

  void take(const MemoryExtras& needs, double chance) {
    const std::optional<MemoryPlan> planned = with(needs);
    if (!planned) fail("its {} do not fit; raise --memory", format_bytes(needs.host_bytes + needs.backend_bytes));
    if (is_auto() && usual_speed(model_.config, *planned, chance) < usual_speed(model_.config, memory_, 0)) {
      fail("its {} are worth more as trunk or cache; name it with --draft to use it anyway",
           format_bytes(needs.backend_bytes));
    }
    memory_ = *planned;
  }

  MemoryPlan& memory_;
  const StoredModel& model_;
  const DraftOptions& options_;
  const Notice& notice_;
  DraftPlan& drafts_;
};

}  // namespace

DraftMode parse_draft_mode(std::string_view name) {
  constexpr std::array<std::string_view, 6> kNames = {"off", "auto", "copy", "dspark", "qwen", "grammar"};
  for (size_t index = 0; index < kNames.size(); ++index) {
    if (name == kNames[index]) return static_cast<DraftMode>(index);
  }
  fail("{} is not auto, off, copy, dspark, qwen or grammar", quote(name));
}

DraftPlan add_drafts_to(MemoryPlan& plan, const StoredModel& model, const std::filesystem::path& model_root,
                        const DraftOptions& options, const Notice& notice) {
  DraftPlan drafts{.model_root = model_root, .synthetic_dspark = options.synthetic_dspark};
  const MemoryBudgets minimum = plan.minimum;
  if (options.mode != DraftMode::kOff) DraftPlanner(plan, model, options, notice, drafts).plan();
  plan.minimum = minimum;  // K3 runs without them.
  return drafts;
}

std::vector<std::unique_ptr<Drafter>> load_drafters(const DraftPlan& plan, Model& model, Backend& backend,
                                                    const Cancellation& cancellation, const Notice& notice,
                                                    const ByteProgress& progress) {
  uint64_t total_bytes = plan.dspark ? plan.dspark->weight_bytes() : 0;
  for (const auto& [drafter, config] : plan.qwens) total_bytes += config.weight_bytes();
  uint64_t done_bytes = 0;
  const LoadedBytes on_loaded = [&](uint64_t size_bytes) {
    cancellation.throw_if_requested();
    if (progress) progress(done_bytes += size_bytes, total_bytes);
  };

  std::vector<std::unique_ptr<Drafter>> drafters;
  const auto load = [&](DraftModel drafter, const auto& make) {
    try {
      drafters.push_back(make(drafter_folder(plan.model_root, drafter)));
    } catch (const Error& error) {
      note_left_out(notice, drafter, error.what());
    }
  };
  if (plan.copies) drafters.push_back(std::make_unique<CopyDrafter>());
  if (const std::optional<DsparkConfig>& config = plan.dspark) {
    load(DraftModel::kDspark, [&](const std::filesystem::path& folder) {
      return std::make_unique<Dspark>(*config, model, backend,
                                      plan.synthetic_dspark ? plan.synthetic_dspark : open_draft_tensors(folder),
                                      on_loaded);
    });
  }
  for (const auto& qwen : plan.qwens) {
    load(qwen.first, [&](const std::filesystem::path& folder) {
      return std::make_unique<QwenDrafter>(name_of(qwen.first), folder, qwen.second,
                                           Tokenizer::load(metadata_folder(plan.model_root)), backend, on_loaded);
    });
  }
  return drafters;
}

}  // namespace millrace
