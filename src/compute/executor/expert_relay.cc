#include "compute/executor/expert_relay.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "storage/checkpoint/layout.h"

namespace millrace {
namespace {

constexpr size_t kMaxBatchExperts = 16;
// An upload cannot be taken back, so a guess goes in pieces, and only so far ahead as keeps the link busy.
constexpr size_t kPiecesPerGuess = 4;
constexpr size_t kUploadsAhead = 2;
// A prediction costs a second read-back, which shows only when nothing else is waited for.
constexpr size_t kQuietLayers = 4;
// Fast drives deliver the next expert within this time, and to sleep and be woken would take a tenth of it.
constexpr double kPollSeconds = 1e-3;

}  // namespace

ExpertRelay::ExpertRelay(const ModelConfig& config, ExpertStream& stream, Backend& backend,
                         const UsageCounts& earlier_runs, SideWork* side)
    : stream_(stream),
      backend_(backend),
      link_(*backend.link()),
      side_(side),
      experts_per_row_(config.moe.experts_per_token),
      experts_per_layer_(config.moe.experts),
      expert_bytes_(expert_layout(config.moe).size_bytes),
      batch_experts_(std::clamp<size_t>(stream.options().gpu_buffers / 4, 1, kMaxBatchExperts)),
      // One batch is uploaded while another runs.
      most_early_(stream.options().gpu_buffers - std::min(stream.options().gpu_buffers, 2 * batch_experts_)),
      cache_limit_(stream.options().gpu_cache_slots),
      cache_(config, backend, stream.options().gpu_buffers, cache_limit_, earlier_runs) {
  if (side != nullptr) side_experts_.emplace(config, *side, stream.options(), earlier_runs);
}

CachePolicy& ExpertRelay::cache_of(size_t layer) {
  CachePolicy* side_cache = side_experts_ ? side_experts_->cache_of(layer) : nullptr;
  return side_cache != nullptr ? *side_cache : cache_.policy();
}

void ExpertRelay::pin_buffers(const ByteProgress& progress) {
  const size_t buffers = stream_.options().buffers + stream_.options().cache_slots;
  pinned_buffers_ = std::min(pinned_buffers_, buffers);
  if (pinned_buffers_ == buffers) return;
  const uint64_t total_bytes = stream_.spare_buffers() * stream_.pool().buffer_bytes();
  uint64_t done_bytes = 0;
  if (progress) progress(done_bytes, total_bytes);
  stream_.pool().stock(stream_.spare_buffers(), [&](const HostMemory& buffer) {
    link_.pin(buffer);
    done_bytes += buffer.size_bytes();
    if (progress) progress(done_bytes, total_bytes);
  });
  pinned_buffers_ = buffers;
}

void ExpertRelay::limit_gpu_cache(size_t slots) {
  cache_limit_ = slots;
  try {
    for (const GpuExpertCache::Evicted& evicted : cache_.evict_to(slots)) {
      // One at a time, since the host's cache may evict one to make room for the next.
      link_.wait_for(hand_down(evicted));
      downloads_.clear();
    }
    cache_.release_slabs();
  } catch (...) {
    abandon_pass();
    throw;
  }
}

void ExpertRelay::limit_side_gpu_caches(std::span<const size_t> slots) {
  if (side_experts_) side_experts_->limit_caches(slots);
}

void ExpertRelay::begin_pass() {
  pin_buffers({});
  if (side_experts_) side_experts_->begin_pass();
  cache_.grow_to(cache_limit_);
  cache_.policy().set_eviction_cost(gpu_eviction_cost_hits(cache_limit_, stream_.options().cache_slots));
}

void ExpertRelay::end_pass() { drain(); }

void ExpertRelay::abandon_pass() noexcept {
  if (side_experts_) {
    side_->abandon();
    side_experts_->clear_caches();
  }
  try {
    drain();
  } catch (const std::exception&) {
    // The pass reports its own failure. This one means that any copy may be missing from either cache.
    cache_.evict_to(0);
    const size_t cache_slots = stream_.options().cache_slots;
    stream_.resize_cache(0);
    stream_.resize_cache(cache_slots);
    pinned_buffers_ = 0;
    forget_pass();
  }
}

void ExpertRelay::drain() {
  if (!uploads_.empty()) link_.wait_for(uploads_.back().fence);
  if (!downloads_.empty()) link_.wait_for(downloads_.back().fence);
  backend_.finish();
  forget_pass();
}

void ExpertRelay::forget_pass() {
  unobserved_.clear();
  side_operands_ = nullptr;
  resident_.clear();
  unplaced_.clear();
  begun_.clear();
  sent_.clear();
  early_.clear();
  batch_buffers_.reset();
  last_batch_ = earlier_layers_ = nullptr;
  uploads_.clear();
  downloads_.clear();
  lent_buffers_ = 0;
  cache_.reclaim();
  stream_.drop_requests();
  stream_.count(std::exchange(counters_, {}));
}

void ExpertRelay::work_ahead() {
  const auto has_work = [this] { return tend_link() || stream_.has_unshown_guesses(); };
  if (!has_work()) return;
  const Fence queued = link_.mark_operations();
  while (!link_.has_passed(queued) && has_work()) {
  }
}

void ExpertRelay::tend() {
  send_what_is_at_hand();
  tend_link();
}

void ExpertRelay::request(size_t layer, std::span<const uint32_t> chosen) {
  layer_ = static_cast<uint32_t>(layer);
  earlier_layers_ = last_batch_;
  rows_of_.clear();
  is_wide_pass_ = chosen.size() > kMostCpuRows * experts_per_row_;
  if (side_ != nullptr && side_->has_cpu() && !is_wide_pass_) {
    rows_of_.resize(experts_per_layer_);
    for (const uint32_t expert : chosen) ++rows_of_[expert];
  }
  const bool all_resident = std::all_of(chosen.begin(), chosen.end(), [&](uint32_t expert) {
    return cache_.policy().contains({layer_, expert}) && stream_.is_own(layer, expert);
  });
  layers_without_upload_ = all_resident ? layers_without_upload_ + 1 : 0;
  if (all_resident && !wants_predictions()) {
    // The backend is idle after a read-back, so bookkeeping that starts nothing waits until it has work again.
    unobserved_.assign(chosen.begin(), chosen.end());
  } else {
    start_layer(chosen);
  }
}

void ExpertRelay::start_layer(std::span<const uint32_t> chosen) {
  settle_early_transfers(chosen);
  send_one_ahead(chosen);
  for (const uint32_t expert : stream_.prepare(layer_, chosen, &cache_of(layer_))) {
    if (cache_.policy().contains({layer_, expert})) {
      resident_.push_back({expert, cache_.address(cache_.slot_of({layer_, expert}))});
    } else {
      unplaced_.push_back({expert, {}, true});
    }
  }
  // With a warm cache the link has more to do than the drives, so it goes first unless the CPU relieves it.
  if (!rows_of_.empty()) start_reads();
  tend();
}

// The caches and the drives take as long to hear of a layer as the link takes for most of an expert.
void ExpertRelay::send_one_ahead(std::span<const uint32_t> chosen) {
  if (begun_.size() >= most_early_ || cache_.free_slots() == 0 || &cache_of(layer_) != &cache_.policy()) return;
  if (!rows_of_.empty() && side_->seconds_until_link_is_free() > 0) return;
  for (const uint32_t expert : chosen) {
    const Landed* held = stream_.find_cached({layer_, expert});
    if (held == nullptr || !stream_.is_own(layer_, expert) || find_begun(expert) != begun_.end()) continue;
    begun_.push_back(begin_transfer({expert, *held}));
    return upload(begun_.back(), expert_bytes_);
  }
}

std::vector<ExpertRelay::Upload>::iterator ExpertRelay::find_begun(uint32_t expert) {
  return std::find_if(begun_.begin(), begun_.end(), [&](const Upload& other) { return other.expert == expert; });
}

void ExpertRelay::settle_early_transfers(std::span<const uint32_t> chosen) {
  for (Upload& transfer : early_) {
    if (early_layer_ == layer_ && stream_.is_own(layer_, transfer.expert) &&
        std::find(chosen.begin(), chosen.end(), transfer.expert) != chosen.end()) {
      counters_.bytes_uploaded_early += transfer.bytes_sent;
      begun_.push_back(std::move(transfer));
    } else {
      counters_.bytes_uploaded_in_vain += transfer.bytes_sent;
      cache_.give_back({transfer.slot, transfer.fence});
    }
  }
  early_.clear();
}

bool ExpertRelay::wants_predictions() const {
  return stream_.wants_predictions() && layers_without_upload_ < kQuietLayers;
}

void ExpertRelay::read_ahead(size_t layer, std::span<const uint32_t> predicted) {
  settle_early_transfers({});
  early_layer_ = static_cast<uint32_t>(layer);
  stream_.expect(layer, predicted, &cache_of(layer));
  tend();
}

// Only what was handed down a moment ago can still be on its way.
void ExpertRelay::await_hand_down(const LandedExpert& landed) {
  for (const Copy& download : downloads_) {
    if (download.buffer == landed.data.buffer) link_.wait_for(download.fence);
  }
}

ExpertRelay::Upload ExpertRelay::begin_transfer(const LandedExpert& landed) {
  await_hand_down(landed);
  link_.pin(*landed.data.buffer);
  auto [slot, last_use] = cache_.take_slot();
  return {landed.expert, slot, std::move(last_use), landed.data};
}

void ExpertRelay::upload(Upload& transfer, size_t most_bytes) {
  const size_t offset = transfer.bytes_sent;
  const auto piece = transfer.source.bytes.subspan(offset, std::min(most_bytes, expert_bytes_ - offset));
  transfer.fence =
      link_.start_upload(piece, cache_.address(transfer.slot) + offset, offset == 0 ? transfer.fence : nullptr);
  uploads_.push_back({transfer.fence, transfer.source.buffer});
  if (side_ != nullptr) side_->count_upload(transfer.fence, piece.size());
  transfer.bytes_sent += piece.size();
  if (transfer.bytes_sent == expert_bytes_) transfer.source = {};
}

ExpertRelay::Place ExpertRelay::choose_place(uint32_t expert) {
  const ExpertKey key{layer_, expert};
  const CachePolicy& cache = cache_of(layer_);
  const bool is_begun = find_begun(expert) != begun_.end();
  const Place main_gpu = is_begun || cache_.free_slots() > 0 ? Place::kMainGpu : Place::kUndecided;
  if (cache.contains(key) || cache.has_chosen(key)) {
    if (&cache == &cache_.policy()) return main_gpu;
    return side_operands_ != nullptr ? Place::kSideGpu : Place::kUndecided;
  }
  if (rows_of_.empty() || is_begun) return main_gpu;

  const double upload_seconds = ratio(expert_bytes_, side_->rates().link_bytes_per_second);
  const double link_seconds = side_->seconds_until_link_is_free() + upload_seconds;
  // Until the CPU can be asked, the link gets only as much as keeps it busy.
  if (side_operands_ == nullptr)
    return link_seconds <= (kUploadsAhead + 1) * upload_seconds ? main_gpu : Place::kUndecided;
  return side_experts_->seconds_until_cpu_has_done(rows_of_[expert]) < link_seconds ? Place::kCpu : main_gpu;
}

void ExpertRelay::send_what_is_at_hand() {
  for (LandedExpert& landed : stream_.take_at_hand(SIZE_MAX)) unplaced_.push_back(std::move(landed));
  // They are read with the most rows first. Mixed, those with many keep the GPU busy while those with few are uploaded.
  if (is_wide_pass_) std::ranges::sort(unplaced_, {}, &LandedExpert::expert);
  for (LandedExpert& landed : std::exchange(unplaced_, {})) {
    const Place place = choose_place(landed.expert);
    if (place == Place::kUndecided) {
      unplaced_.push_back(std::move(landed));
    } else if (place == Place::kMainGpu) {
      send(landed);
    } else if (place == Place::kSideGpu) {
      await_hand_down(landed);
      side_experts_->add_for_gpu(layer_, landed, *side_operands_);
      counters_.expert_bytes_uploaded += landed.data.bytes.size();
    } else {
      await_hand_down(landed);
      side_experts_->add_for_cpu(landed, *side_operands_);
      counters_.expert_bytes_on_cpu += expert_bytes_;
    }
  }
  if (side_operands_ != nullptr) side_experts_->start_jobs(*side_operands_);
}

// Fetching the input waits for the GPU, so it comes before the GPU is given experts that are still on the link.
void ExpertRelay::start_side_work(const ExpertOperands& operands) {
  const bool may_have_work = !rows_of_.empty() || &cache_of(layer_) != &cache_.policy();
  if (side_operands_ != nullptr || !may_have_work || (unplaced_.empty() && !stream_.has_more())) return;
  side_->take_input(operands.input);
  side_operands_ = &operands;
}

void ExpertRelay::send(const LandedExpert& landed) {
  const auto early = find_begun(landed.expert);
  Upload transfer = early != begun_.end() ? std::move(*early) : begin_transfer(landed);
  if (early != begun_.end()) begun_.erase(early);
  if (transfer.bytes_sent < expert_bytes_) {
    upload(transfer, expert_bytes_);
    uploads_.back().is_lent = !landed.is_cached;
    lent_buffers_ += landed.is_cached ? 0 : 1;
  }
  counters_.expert_bytes_uploaded += expert_bytes_;

  const ExpertKey key{layer_, landed.expert};
  transfer.is_kept = cache_.policy().has_chosen(key);
  if (transfer.is_kept) {
    if (const auto evicted = cache_.keep(key, transfer.slot)) cache_.give_back({evicted->slot, hand_down(*evicted)});
  }
  sent_.push_back(std::move(transfer));
}

// Returns the last use of its slot.
Fence ExpertRelay::hand_down(const GpuExpertCache::Evicted& evicted) {
  Fence last_use = earlier_layers_;
  stream_.hand_down(evicted.key, [&](const std::shared_ptr<HostMemory>& buffer) {
    link_.pin(*buffer);
    last_use = link_.start_download(cache_.address(evicted.slot), buffer->bytes().first(expert_bytes_), last_use);
    downloads_.push_back({last_use, buffer});
    counters_.expert_bytes_downloaded += expert_bytes_;
  });
  return last_use;
}

void ExpertRelay::send_guesses() {
  // An expert that a further GPU's cache wants must go there.
  if (&cache_of(early_layer_) != &cache_.policy()) {
    while (stream_.show_guess()) {
    }
    return;
  }
  while (uploads_.size() < kUploadsAhead && unplaced_.empty()) {
    if (!rows_of_.empty() &&
        side_->seconds_until_link_is_free() > ratio(expert_bytes_, side_->rates().link_bytes_per_second))
      return;
    if (early_.empty() || early_.back().bytes_sent == expert_bytes_) {
      if (early_.size() + begun_.size() >= most_early_ || cache_.free_slots() == 0) return;
      const std::optional<LandedExpert> guess = stream_.show_guess();
      if (!guess) return;
      early_.push_back(begin_transfer(*guess));
    }
    upload(early_.back(), round_up(divide_up(expert_bytes_, kPiecesPerGuess), kPageBytes));
  }
}

void ExpertRelay::start_reads() {
  const size_t unplaced_buffers = std::ranges::count(unplaced_, false, &LandedExpert::is_cached);
  stream_.start_reads(lent_buffers_ + unplaced_buffers + (side_ != nullptr ? side_->held_read_buffers() : 0));
}

// Gives the drives the buffers of the copies and jobs that have ended, and an idle link a guess. Returns whether the
// link or a side processor is busy.
bool ExpertRelay::tend_link() {
  for (std::deque<Copy>* copies : {&uploads_, &downloads_}) {
    for (; !copies->empty() && link_.has_passed(copies->front().fence); copies->pop_front())
      lent_buffers_ -= copies->front().is_lent ? 1 : 0;
  }
  const bool side_is_busy = side_operands_ != nullptr && side_->deliver();
  start_reads();
  send_guesses();
  return !uploads_.empty() || side_is_busy;
}

void ExpertRelay::release_batch() {
  if (!batch_buffers_) return;
  last_batch_ = link_.mark_operations();
  for (const uint32_t slot : *batch_buffers_) cache_.give_back({slot, last_batch_});
  batch_buffers_.reset();
}

// A batch takes as many launches whatever its size, so it grows for as long as the one before has not run.
void ExpertRelay::wait_for_batch() {
  while (true) {
    tend();
    if ((!stream_.has_more() && unplaced_.empty()) || sent_.size() >= batch_experts_) return;
    if (!sent_.empty() && (cache_.free_slots() == 0 || link_.has_passed(last_batch_))) return;
    if (stream_.is_reading()) {
      stream_.wait([this, time = Stopwatch()] { return tend_link() || time.seconds() < kPollSeconds; });
    } else if (!uploads_.empty()) {
      link_.wait_for(uploads_.front().fence);
    } else {
      require(side_operands_ != nullptr, "reads that cannot start are waiting for the buffers of uploads or jobs");
      std::this_thread::yield();
    }
  }
}

std::vector<ReadyExpert> ExpertRelay::take_ready(const ExpertOperands& operands) {
  if (!unobserved_.empty()) start_layer(std::exchange(unobserved_, {}));
  release_batch();
  start_side_work(operands);
  if (!resident_.empty()) {
    batch_buffers_.emplace();
    return std::exchange(resident_, {});
  }
  wait_for_batch();
  if (sent_.empty()) {
    if (side_operands_ != nullptr) side_->finish([this] { tend_link(); });
    side_operands_ = nullptr;
    return {};
  }

  std::vector<ReadyExpert> ready;
  batch_buffers_.emplace();
  for (; !sent_.empty() && ready.size() < batch_experts_; sent_.pop_front()) {
    const Upload& transfer = sent_.front();
    link_.hold_operations(transfer.fence);
    ready.push_back({transfer.expert, cache_.address(transfer.slot)});
    if (!transfer.is_kept) batch_buffers_->push_back(transfer.slot);
  }
  return ready;
}

}  // namespace millrace
