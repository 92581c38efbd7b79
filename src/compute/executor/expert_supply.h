#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/progress.h"
#include "compute/backend.h"
#include "storage/reading/expert_stream.h"

namespace millrace {

class SideWork;

// What the requested experts are to compute.
struct ExpertOperands {
  Rows input;
  GluCaps caps;
  std::function<ExpertWork(uint32_t expert, const std::byte* bytes)> work_of;
};

struct ReadyExpert {
  uint32_t expert = 0;
  const std::byte* bytes = nullptr;  // In the backend's memory.
};

// Puts the routed experts that a pass needs where the backend's operations can read them. Routes and predictions are
// experts_per_token experts for each row.
class ExpertSupply {
 public:
  virtual ~ExpertSupply() = default;

  // Before the first pass, which would otherwise do it: pins the host's buffers, if the backend needs that.
  virtual void pin_buffers(const ByteProgress& /*progress*/) {}
  // Between passes. The cache in the backend's own memory shrinks at once, and grows in begin_pass().
  virtual void limit_gpu_cache(size_t /*slots*/) {}
  virtual void limit_side_gpu_caches(std::span<const size_t> /*slots*/) {}

  // Once the pass has allocated all that it needs.
  virtual void begin_pass() {}
  virtual void end_pass() {}
  // In its place, after a failure anywhere in the pass.
  virtual void abandon_pass() noexcept {}

  // During a read-back: goes on with the next layer's experts while the backend does what is queued.
  virtual void work_ahead() {}
  // While the host waits for something else: moves on whatever has landed.
  virtual void tend() {}
  virtual void request(size_t layer, std::span<const uint32_t> chosen) = 0;
  virtual bool is_cached(ExpertKey key) = 0;
  virtual bool wants_predictions() const = 0;
  // Within a row, the surest comes first.
  virtual void read_ahead(size_t layer, std::span<const uint32_t> predicted) = 0;
  // Some of the requested experts, for the operations that are queued before the next call. Side processors may compute
  // others meanwhile. Empty once all were taken or their results are queued.
  virtual std::vector<ReadyExpert> take_ready(const ExpertOperands& operands) = 0;
};

// Everything that it is given must outlive it. `side` may be null.
std::unique_ptr<ExpertSupply> make_expert_supply(const ModelConfig& config, WeightStore& store, Backend& backend,
                                                 SideWork* side);

}  // namespace millrace
