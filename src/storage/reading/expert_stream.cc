#include "storage/reading/expert_stream.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <utility>

namespace millrace {
namespace {

// The starting point is what others report of K3, and weighs as much as a few rows.
constexpr double kFirstRankPrecision = 0.88;
constexpr double kLastRankPrecision = 0.3;
constexpr double kPriorRows = 4;
// Older rows fade, so that the figures follow the text.
constexpr double kMaxEvidenceRows = 64;

}  // namespace

void ExpertCache::leave_slabs(const BufferPool& pool) {
  for (Landed& expert : held_) {
    if (!expert.buffer || !pool.has_given_up(*expert.buffer)) continue;
    const std::shared_ptr<HostMemory> buffer = pool.take();
    const std::span<std::byte> bytes =
        buffer->bytes().subspan(expert.bytes.data() - expert.buffer->data(), expert.bytes.size());
    std::ranges::copy(expert.bytes, bytes.begin());
    expert = {buffer, bytes};
  }
}

ReadAheadAdvisor::ReadAheadAdvisor(const ModelConfig& config)
    : experts_(config.moe.experts), ranks_(config.moe.experts_per_token), evidence_(config.layers(), kPriorRows) {
  for (size_t index = 0; index < config.layers() * ranks_; ++index) {
    const double depth = static_cast<double>(index % ranks_) / static_cast<double>(ranks_);
    precision_.push_back(kFirstRankPrecision + depth * (kLastRankPrecision - kFirstRankPrecision));
  }
}

std::vector<Guess> ReadAheadAdvisor::advise(size_t layer, std::span<const uint32_t> predicted) {
  predicted_layer_ = layer;
  predicted_.assign(predicted.begin(), predicted.end());
  // An expert goes unneeded only if every row that predicted it was wrong.
  std::vector<double> unneeded(experts_, 1);
  for (size_t index = 0; index < predicted.size(); ++index)
    unneeded[predicted[index]] *= 1 - precision_[layer * ranks_ + index % ranks_];
  std::vector<Guess> guesses;
  for (const uint32_t expert : predicted) {
    if (unneeded[expert] < 1) guesses.push_back({expert, 1 - unneeded[expert]});
    unneeded[expert] = 1;
  }
  std::stable_sort(guesses.begin(), guesses.end(),
                   [](const Guess& left, const Guess& right) { return left.chance > right.chance; });
  return guesses;
}

void ReadAheadAdvisor::learn(size_t layer, std::span<const uint32_t> chosen) {
  if (predicted_layer_ != layer || predicted_.size() != chosen.size()) return;
  predicted_layer_.reset();
  for (size_t first = 0; first < chosen.size(); first += ranks_) {
    const std::span<const uint32_t> row = chosen.subspan(first, ranks_);
    evidence_[layer] = std::min(evidence_[layer] + 1, kMaxEvidenceRows);
    for (size_t rank = 0; rank < ranks_; ++rank) {
      const double right = std::find(row.begin(), row.end(), predicted_[first + rank]) != row.end() ? 1 : 0;
      double& precision = precision_[layer * ranks_ + rank];
      precision += (right - precision) / evidence_[layer];
    }
  }
}

namespace {

// Enough to decode with, made ready at start-up. Prompts and a filling cache take the others as they go, so that a
// short run does not first wait for memory that it will never use.
constexpr size_t kStockedBuffers = 48;
// Taking every buffer at once would leave the drives idle until all were computed.
constexpr size_t kMaxBatchExperts = 16;

// Below the first chance a read is not worth its memory traffic; from the second on it is as good as a demand.
constexpr double kWorthwhileChance = 0.25;
constexpr double kLikelyChance = 0.97;
// The idle time varies from pass to pass, and a guess that is not begun costs nothing.
constexpr double kSpareGuesses = 3;

}  // namespace

ExpertStream::ExpertStream(const ModelConfig& config, const Catalogue& catalogue, ReadScheduler& scheduler,
                           const StreamOptions& options, const UsageCounts& earlier_runs)
    : config_(config),
      catalogue_(catalogue),
      scheduler_(scheduler),
      options_(options),
      buffers_(
          options.pool.value_or(BufferPool(ReadScheduler::buffer_bytes_for(expert_layout(config.moe).size_bytes)))),
      cache_(config, options.cache_slots, earlier_runs),
      advisor_(config),
      idle_times_(config.layers()),
      usage_(config) {
  counters_.drives.resize(scheduler.drive_counters().size());
  buffers_.trim(most_buffers());
  buffers_.stock(std::min({options.buffers, kStockedBuffers, spare_buffers()}));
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
  prepare(layer, chosen, nullptr);
  start_reads();
}

std::vector<uint32_t> ExpertStream::prepare(size_t layer, std::span<const uint32_t> chosen, CachePolicy* above) {
  const size_t pass_rows = chosen.size() / config_.moe.experts_per_token;
  std::vector<ExpertDemand> demands = count_demands(chosen);
  for (const auto& [expert, rows] : demands) usage_.add(layer, expert, rows);
  std::erase_if(demands, [&](const ExpertDemand& demand) { return !is_own(layer, demand.expert); });
  measure_idle_time(layer, pass_rows);
  advisor_.learn(layer, chosen);
  if (above != nullptr) above->observe(layer, demands, pass_rows);

  layer_ = layer;
  latest_ = {};
  kept_above_.clear();
  cached_.clear();
  demanded_.clear();
  std::vector<uint32_t> held_above;
  std::vector<uint32_t> missed;
  for (const auto& [expert, rows] : demands) {
    const ExpertKey key{static_cast<uint32_t>(layer), expert};
    const bool goes_up = above != nullptr && (above->contains(key) || above->has_chosen(key));
    if (goes_up) kept_above_.push_back(expert);
    if (goes_up && above->contains(key)) {
      held_above.push_back(expert);
    } else if (const Landed* held = cache_.find(key)) {
      cached_.push_back({expert, *held, !goes_up});
    } else {
      missed.push_back(expert);
    }
  }
  cache_.observe(layer, demands, pass_rows, kept_above_);
  counters_.experts_needed += demands.size();
  counters_.cache_hits += demands.size() - missed.size();
  counters_.gpu_cache_hits += held_above.size();
  settle_guesses(layer, missed);
  unstarted_.assign(missed.begin(), missed.end());
  return held_above;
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
  const bool had_guesses = !guessed_.empty();
  drop_guesses();
  if (had_guesses) scheduler_.promote(promoted);
}

void ExpertStream::drop_requests() {
  cached_.clear();
  unstarted_.clear();
  demanded_.clear();
  drop_guesses();
}

void ExpertStream::drop_guesses() {
  guessed_.clear();
  guesses_shown_ = 0;
  unstarted_guesses_.clear();
  cached_guesses_.clear();
}

void ExpertStream::measure_idle_time(size_t layer, size_t pass_rows) {
  const double now = now_seconds();
  if (idle_start_seconds_ > 0) idle_times_[layer] = {pass_rows, now - idle_start_seconds_};
  idle_start_seconds_ = now;
}

// How many experts the drives can read in the idle time before this layer routes.
size_t ExpertStream::experts_in_idle_time(size_t layer, size_t pass_rows, bool must_end) const {
  const IdleTime& idle = idle_times_[layer];
  if (idle.pass_rows == 0) return must_end ? 0 : options_.buffers;
  // With drafts the width changes from pass to pass. A wider one computes longer, at most in proportion.
  const double seconds = idle.seconds * std::max(ratio(pass_rows, idle.pass_rows), 1.0);
  const double experts = seconds * scheduler_.bytes_per_second() / static_cast<double>(buffers_.buffer_bytes());
  return static_cast<size_t>(
      std::min(must_end ? experts : std::ceil(experts) + kSpareGuesses, static_cast<double>(options_.buffers)));
}

void ExpertStream::read_ahead(size_t layer, std::span<const uint32_t> predicted) {
  expect(layer, predicted, nullptr);
  start_reads();
}

void ExpertStream::expect(size_t layer, std::span<const uint32_t> predicted, const CachePolicy* above) {
  guessed_layer_ = layer;
  drop_guesses();
  const bool must_end =
      !predicted.empty() && scheduler_.is_one_long_read(catalogue_.experts.at(layer).at(predicted.front()));
  const size_t depth = options_.read_ahead.value_or(
      experts_in_idle_time(layer, predicted.size() / config_.moe.experts_per_token, must_end));
  for (const Guess& guess : advisor_.advise(layer, predicted)) {
    const ExpertKey key{static_cast<uint32_t>(layer), guess.expert};
    if (!is_own(layer, guess.expert) || (above != nullptr && above->contains(key))) continue;
    const bool within_depth = unstarted_guesses_.size() < depth;
    const bool justified = guess.chance >= kLikelyChance || (within_depth && guess.chance >= kWorthwhileChance);
    if (cache_.find(key) != nullptr) {
      if (guess.chance >= kWorthwhileChance) cached_guesses_.push_back(guess);
    } else if (options_.read_ahead ? within_depth : justified) {
      unstarted_guesses_.push_back(guess);
    }
  }
}

std::optional<LandedExpert> ExpertStream::show_guess() {
  const Reading* read = guesses_shown_ < guessed_.size() ? &guessed_[guesses_shown_] : nullptr;
  if (read != nullptr && !read->fetch->has_landed()) read = nullptr;
  while (!cached_guesses_.empty() && (read == nullptr || cached_guesses_.front().chance >= read->chance)) {
    const uint32_t expert = cached_guesses_.front().expert;
    cached_guesses_.pop_front();
    if (const Landed* held = cache_.find({static_cast<uint32_t>(guessed_layer_), expert}))
      return LandedExpert{expert, *held, true};
  }
  if (read == nullptr) return std::nullopt;
  ++guesses_shown_;
  return LandedExpert{read->expert, scheduler_.finish(read->fetch)};
}

bool ExpertStream::has_unshown_guesses() const {
  return !cached_guesses_.empty() || guesses_shown_ < guessed_.size() || !unstarted_guesses_.empty();
}

ExpertStream::Reading ExpertStream::start(size_t layer, uint32_t expert, Priority priority) {
  return {expert, scheduler_.start(catalogue_.experts.at(layer).at(expert),
                                   fmt::format("expert {} of layer {}", expert, layer), buffers_, priority)};
}

void ExpertStream::start_reads(size_t held_buffers) {
  const auto has_buffer = [&] { return held_buffers + demanded_.size() + guessed_.size() < options_.buffers; };
  for (; !unstarted_.empty() && has_buffer(); unstarted_.pop_front())
    demanded_.push_back(start(layer_, unstarted_.front(), Priority::kDemand));
  for (; !unstarted_guesses_.empty() && has_buffer(); unstarted_guesses_.pop_front()) {
    const Guess& guess = unstarted_guesses_.front();
    guessed_.push_back(
        start(guessed_layer_, guess.expert, guess.chance >= kLikelyChance ? Priority::kLikely : Priority::kGuess));
    guessed_.back().chance = guess.chance;
  }
}

std::vector<LandedExpert> ExpertStream::take_landed(size_t held_buffers) {
  start_reads(held_buffers);
  if (!cached_.empty() || !is_reading()) return take_at_hand(cached_.size());
  wait({});
  return take_at_hand(std::min<uint64_t>(kMaxBatchExperts, divide_up(options_.buffers, 4)));
}

void ExpertStream::wait(const std::function<bool()>& meanwhile) {
  std::vector<std::shared_ptr<Fetch>> fetches;
  fetches.reserve(demanded_.size());
  for (const Reading& reading : demanded_) fetches.push_back(reading.fetch);
  scheduler_.wait_for_any(fetches, meanwhile);
  if (std::any_of(fetches.begin(), fetches.end(), std::mem_fn(&Fetch::has_landed))) return;
  for (const auto& fetch : fetches) {
    if (scheduler_.status_of(*fetch).ended) scheduler_.finish(fetch);  // Throws its failure.
  }
}

std::vector<LandedExpert> ExpertStream::take_at_hand(size_t most) {
  std::vector<LandedExpert> landed;
  for (; !cached_.empty() && landed.size() < most; cached_.pop_front()) landed.push_back(std::move(cached_.front()));
  if (!is_reading()) return landed;
  for (auto reading = demanded_.begin(); reading != demanded_.end() && landed.size() < most;) {
    if (reading->fetch->has_landed()) {
      landed.push_back(take(*reading));
      reading = demanded_.erase(reading);
    } else {
      ++reading;
    }
  }
  if (demanded_.empty() && unstarted_.empty()) {
    ++counters_.layers_read;
    ++counters_.drives[latest_.last_drive].layers_finished_last;
    idle_start_seconds_ = std::max(idle_start_seconds_, latest_.last_seconds);
  }
  return landed;
}

LandedExpert ExpertStream::take(const Reading& reading) {
  LandedExpert landed{reading.expert, scheduler_.finish(reading.fetch)};
  const ReadScheduler::Status status = scheduler_.status_of(*reading.fetch);
  if (status.last_seconds > latest_.last_seconds) latest_ = status;
  counters_.expert_bytes_read += status.bytes_landed;
  if (std::find(kept_above_.begin(), kept_above_.end(), reading.expert) == kept_above_.end())
    landed.is_cached = cache_.offer({static_cast<uint32_t>(layer_), reading.expert}, landed.data);
  return landed;
}

void ExpertStream::hand_down(ExpertKey key, const std::function<void(const std::shared_ptr<HostMemory>&)>& fill) {
  if (!cache_.policy().would_admit(key)) return;
  const std::shared_ptr<HostMemory> buffer = buffers_.take();
  fill(buffer);
  cache_.offer(key, {buffer, buffer->bytes().first(expert_layout(config_.moe).size_bytes)});
}

size_t ExpertStream::most_buffers() const {
  // No more than two layers are ever under way.
  const size_t layers = std::min<size_t>(2, config_.routed_layers());
  return std::min(options_.buffers, layers * config_.moe.experts) + options_.cache_slots;
}

void ExpertStream::resize_cache(size_t slots) {
  if (std::exchange(options_.cache_slots, slots) != slots) cache_.resize(slots);
  if (buffers_.trim(most_buffers())) cache_.leave_slabs(buffers_);
}

void ExpertStream::take_all_memory() const { buffers_.stock(spare_buffers()); }

ReadCounters ExpertStream::counters() const {
  return counters_ + ReadCounters{.wait_seconds = scheduler_.wait_seconds(), .drives = scheduler_.drive_counters()};
}

UsageCounts ExpertStream::take_usage() { return std::exchange(usage_, UsageCounts(config_)); }

}  // namespace millrace
