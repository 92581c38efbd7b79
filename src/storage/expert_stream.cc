#include "storage/expert_stream.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace millrace {
namespace {

// Enough to decode with, made ready at start-up. Prompts and a filling cache take the others as they go, so that a
// short run does not first wait for memory that it will never use.
constexpr size_t kStockedBuffers = 48;
// Taking every buffer at once would leave the drives idle until all were computed.
constexpr size_t kMaxBatchExperts = 16;

// Below the first chance a read is not worth its memory traffic; from the second on it is as good as a demand.
constexpr double kWorthwhileChance = 0.25;
constexpr double kLikelyChance = 0.97;

}  // namespace

ExpertStream::ExpertStream(const ModelConfig& config, const Catalogue& catalogue, ReadScheduler& scheduler,
                           const StreamOptions& options, const UsageCounts& earlier_runs)
    : config_(config),
      catalogue_(catalogue),
      scheduler_(scheduler),
      options_(options),
      buffers_(ReadScheduler::buffer_bytes_for(expert_layout(config.moe).size_bytes)),
      cache_(config, options.cache_slots, earlier_runs),
      advisor_(config),
      lulls_(config.layers()),
      usage_(config) {
  counters_.drives.resize(scheduler.drive_counters().size());
  if (config.layers() > config.dense_layers)
    buffers_.stock(std::min({options.buffers, kStockedBuffers, 2 * config.moe.experts}));
}

std::vector<ExpertDemand> ExpertStream::count_demands(std::span<const uint32_t> chosen) const {
  std::vector<uint32_t> rows(config_.moe.experts);
  for (const uint32_t expert : chosen) ++rows.at(expert);
  std::vector<ExpertDemand> demands;
  for (uint32_t expert = 0; expert < rows.size(); ++expert) {
    if (rows[expert] > 0) demands.push_back({expert, rows[expert]});
  }
  // The last expert to land is computed with no demand left for the drives, so it should be a quick one.
  std::stable_sort(demands.begin(), demands.end(),
                   [](const ExpertDemand& left, const ExpertDemand& right) { return left.rows > right.rows; });
  return demands;
}

void ExpertStream::request(size_t layer, std::span<const uint32_t> chosen) {
  const size_t pass_rows = chosen.size() / config_.moe.experts_per_token;
  const std::vector<ExpertDemand> demands = count_demands(chosen);
  measure_lull(layer, pass_rows);
  advisor_.learn(layer, chosen);
  cache_.observe(layer, demands, pass_rows);

  layer_ = layer;
  latest_ = {};
  cached_.clear();
  demanded_.clear();
  std::vector<uint32_t> missed;
  for (const auto& [expert, rows] : demands) {
    usage_.add(layer, expert, rows);
    if (const Landed* held = cache_.find({static_cast<uint32_t>(layer), expert})) {
      cached_.push_back({expert, *held});
    } else {
      missed.push_back(expert);
    }
  }
  counters_.experts_needed += demands.size();
  counters_.cache_hits += cached_.size();
  settle_guesses(layer, missed);
  unstarted_.assign(missed.begin(), missed.end());
  start_reads();
}

// Turns right guesses into demands, removing them from `missed`, and drops the others.
void ExpertStream::settle_guesses(size_t layer, std::vector<uint32_t>& missed) {
  std::vector<std::shared_ptr<Fetch>> promoted;
  for (const Reading& guess : guessed_) {
    const uint64_t bytes_begun = scheduler_.status_of(*guess.fetch).bytes_begun;
    counters_.experts_read_ahead += bytes_begun > 0 ? 1 : 0;
    if (guessed_layer_ == layer && std::erase(missed, guess.expert) > 0) {
      demanded_.push_back(guess);
      promoted.push_back(guess.fetch);
    } else {
      counters_.experts_read_ahead_in_vain += bytes_begun > 0 ? 1 : 0;
      counters_.bytes_read_in_vain += bytes_begun;
    }
  }
  guessed_.clear();
  unstarted_guesses_.clear();
  scheduler_.promote(promoted);
}

void ExpertStream::measure_lull(size_t layer, size_t pass_rows) {
  const double now = now_seconds();
  if (lull_start_seconds_ > 0) lulls_[layer] = {pass_rows, now - lull_start_seconds_};
  lull_start_seconds_ = now;
}

// Guessing deeper would only leave the least sure guess in flight when the demands arrive.
size_t ExpertStream::experts_per_lull(size_t layer, size_t pass_rows) const {
  const Lull& lull = lulls_[layer];
  if (lull.pass_rows != pass_rows) return options_.buffers;
  const double experts = lull.seconds * scheduler_.bytes_per_second() / static_cast<double>(buffers_.buffer_bytes());
  return static_cast<size_t>(std::min(std::ceil(experts) + 1, static_cast<double>(options_.buffers)));
}

void ExpertStream::read_ahead(size_t layer, std::span<const uint32_t> predicted) {
  guessed_layer_ = layer;
  guessed_.clear();
  unstarted_guesses_.clear();
  const size_t depth =
      options_.read_ahead.value_or(experts_per_lull(layer, predicted.size() / config_.moe.experts_per_token));
  for (const Guess& guess : advisor_.advise(layer, predicted)) {
    const bool within_depth = unstarted_guesses_.size() < depth;
    const bool justified = guess.chance >= kLikelyChance || (within_depth && guess.chance >= kWorthwhileChance);
    if (!(options_.read_ahead ? within_depth : justified)) break;
    if (cache_.find({static_cast<uint32_t>(layer), guess.expert}) == nullptr) unstarted_guesses_.push_back(guess);
  }
  start_reads();
}

ExpertStream::Reading ExpertStream::start(size_t layer, uint32_t expert, Priority priority) {
  return {expert, scheduler_.start(catalogue_.experts.at(layer).at(expert),
                                   fmt::format("expert {} of layer {}", expert, layer), buffers_, priority)};
}

void ExpertStream::start_reads() {
  const auto has_buffer = [this] { return demanded_.size() + guessed_.size() < options_.buffers; };
  for (; !unstarted_.empty() && has_buffer(); unstarted_.pop_front())
    demanded_.push_back(start(layer_, unstarted_.front(), Priority::kDemand));
  for (; !unstarted_guesses_.empty() && has_buffer(); unstarted_guesses_.pop_front()) {
    const Guess& guess = unstarted_guesses_.front();
    guessed_.push_back(
        start(guessed_layer_, guess.expert, guess.chance >= kLikelyChance ? Priority::kLikely : Priority::kGuess));
  }
}

std::vector<LandedExpert> ExpertStream::take_landed() {
  start_reads();
  if (!cached_.empty() || demanded_.empty()) return std::exchange(cached_, {});

  std::vector<std::shared_ptr<Fetch>> fetches;
  fetches.reserve(demanded_.size());
  for (const Reading& reading : demanded_) fetches.push_back(reading.fetch);
  scheduler_.wait_for_any(fetches);

  const size_t most = std::min<uint64_t>(kMaxBatchExperts, divide_up(options_.buffers, 4));
  std::vector<LandedExpert> landed;
  for (auto reading = demanded_.begin(); reading != demanded_.end() && landed.size() < most;) {
    if (scheduler_.status_of(*reading->fetch).ended) {
      landed.push_back(take(*reading));
      reading = demanded_.erase(reading);
    } else {
      ++reading;
    }
  }
  if (demanded_.empty() && unstarted_.empty()) {
    ++counters_.layers_read;
    ++counters_.drives[latest_.last_drive].layers_finished_last;
    lull_start_seconds_ = std::max(lull_start_seconds_, latest_.last_seconds);
  }
  return landed;
}

LandedExpert ExpertStream::take(const Reading& reading) {
  LandedExpert landed{reading.expert, scheduler_.finish(reading.fetch)};
  const ReadScheduler::Status status = scheduler_.status_of(*reading.fetch);
  if (status.last_seconds > latest_.last_seconds) latest_ = status;
  counters_.expert_bytes_read += landed.data.bytes.size();
  cache_.offer({static_cast<uint32_t>(layer_), reading.expert}, landed.data);
  return landed;
}

void ExpertStream::resize_cache(size_t slots) {
  if (std::exchange(options_.cache_slots, slots) == slots) return;
  cache_.resize(slots);
  buffers_.trim(options_.buffers);
}

void ExpertStream::take_all_memory() const { buffers_.stock(options_.buffers + options_.cache_slots); }

ReadCounters ExpertStream::counters() const {
  return counters_ + ReadCounters{.wait_seconds = scheduler_.wait_seconds(), .drives = scheduler_.drive_counters()};
}

UsageCounts ExpertStream::take_usage() { return std::exchange(usage_, UsageCounts(config_)); }

}  // namespace millrace
