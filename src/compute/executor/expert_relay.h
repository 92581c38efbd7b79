#pragma once

#include <deque>

#include "compute/executor/expert_supply.h"
#include "compute/executor/gpu_expert_cache.h"
#include "compute/executor/side_experts.h"

namespace millrace {

// Takes experts across a Link: each is uploaded as it lands, and its buffer returns to the drives once the upload has
// passed. Fences order the uploads, the operations and the reuse of slots, so the host waits only for the drives.
// No copy is under way between passes.
//
// With side processors, an expert that a GPU's cache holds or wants goes to that GPU. Any other goes to the CPU or over
// the link, whichever would finish it sooner.
class ExpertRelay final : public ExpertSupply {
 public:
  ExpertRelay(const ModelConfig& config, ExpertStream& stream, Backend& backend, const UsageCounts& earlier_runs,
              SideWork* side);

  void pin_buffers(const ByteProgress& progress) override;
  void limit_gpu_cache(size_t slots) override;
  void limit_side_gpu_caches(std::span<const size_t> slots) override;

  void begin_pass() override;
  void end_pass() override;
  void abandon_pass() noexcept override;

  void work_ahead() override;
  void tend() override;
  void request(size_t layer, std::span<const uint32_t> chosen) override;
  bool wants_predictions() const override;
  bool is_cached(ExpertKey key) override {
    return cache_of(key.layer).contains(key) || stream_.find_cached(key) != nullptr;
  }
  void read_ahead(size_t layer, std::span<const uint32_t> predicted) override;
  std::vector<ReadyExpert> take_ready(const ExpertOperands& operands) override;

  const CachePolicy& gpu_policy() { return cache_.policy(); }

 private:
  // An expert on its way into a slot.
  struct Upload {
    uint32_t expert = 0;
    uint32_t slot = 0;
    Fence fence;  // The slot's last use, and then the last upload to it.
    Landed source;
    size_t bytes_sent = 0;
    bool is_kept = false;  // By the GPU's cache.
  };

  // A copy that may not have passed, and the host memory that it needs.
  struct Copy {
    Fence fence;
    std::shared_ptr<const HostMemory> buffer;
    bool is_lent = false;  // The stream is short of a buffer until then.
  };

  enum class Place : uint8_t { kUndecided, kMainGpu, kSideGpu, kCpu };

  CachePolicy& cache_of(size_t layer);
  void start_layer(std::span<const uint32_t> chosen);
  void send_one_ahead(std::span<const uint32_t> chosen);
  std::vector<Upload>::iterator find_begun(uint32_t expert);
  void settle_early_transfers(std::span<const uint32_t> chosen);
  Upload begin_transfer(const LandedExpert& landed);
  void upload(Upload& transfer, size_t most_bytes);
  void await_hand_down(const LandedExpert& landed);
  void send_what_is_at_hand();
  Place choose_place(uint32_t expert);
  void start_side_work(const ExpertOperands& operands);
  void send(const LandedExpert& landed);
  void send_guesses();
  Fence hand_down(const GpuExpertCache::Evicted& evicted);
  void start_reads();
  bool tend_link();
  void wait_for_batch();
  void release_batch();
  void drain();
  void forget_pass();

  ExpertStream& stream_;
  Backend& backend_;
  Link& link_;
  SideWork* side_;
  std::optional<SideExperts> side_experts_;
  size_t experts_per_row_;
  size_t experts_per_layer_;
  size_t expert_bytes_;
  size_t batch_experts_;
  size_t most_early_;
  size_t cache_limit_;
  size_t pinned_buffers_ = 0;  // For reads and for the host's cache, which trade them between passes.
  GpuExpertCache cache_;

  uint32_t layer_ = 0;
  bool is_wide_pass_ = false;
  size_t layers_without_upload_ = 0;
  std::vector<uint32_t> unobserved_;               // A request that the caches have yet to see.
  std::vector<uint32_t> rows_of_;                  // By expert, for the CPU. Empty in a pass that is too wide for it.
  const ExpertOperands* side_operands_ = nullptr;  // Once the side processors have the layer's input.
  std::vector<ReadyExpert> resident_;
  std::vector<LandedExpert> unplaced_;  // At hand, but with no processor or no slot yet.
  std::vector<Upload> begun_;           // Early ones that the layer needs, and that the stream has yet to hand over.
  std::deque<Upload> sent_;
  std::optional<std::vector<uint32_t>> batch_buffers_;  // The slots that are free once the last batch has run.
  Fence last_batch_;
  Fence earlier_layers_;

  uint32_t early_layer_ = 0;
  std::vector<Upload> early_;  // Only the last may be partly sent.

  std::deque<Copy> uploads_;
  std::deque<Copy> downloads_;
  size_t lent_buffers_ = 0;
  ReadCounters counters_;
};

}  // namespace millrace
