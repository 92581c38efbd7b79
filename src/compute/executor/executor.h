// The seam between K3's mathematics and the machine. The model asks for results: this matrix, or these experts, for
// these rows. Where the weights lie, how they reach a processor and in which order things overlap is decided here, and
// never changes a bit of a result.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/progress.h"
#include "base/token.h"
#include "compute/backend.h"
#include "compute/executor/side_work.h"
#include "compute/executor/trunk_layout.h"
#include "storage/checkpoint/catalogue.h"

namespace millrace {

class ExpertSupply;
class HostGroup;
class WeightArena;
class WideMatrices;
struct Dispatch;
struct ReadCounters;
struct WeightStore;

// One of the trunk's large matrices. Its values may be in memory, or may stream in every pass.
struct WideMatrix {
  size_t rows = 0;
  size_t columns = 0;
  WideMatrices* owner = nullptr;
  size_t index = 0;

  // Backend::multiply(), with the same bits wherever the values are.
  void multiply(Rows input, Rows output) const;
};

// Gives a layer's likely experts, experts_per_token for each row and the surest first, or nothing for a layer without
// experts. It calls `meanwhile` while they are on the way back from the backend.
using ExpertPredictor = std::function<std::optional<std::vector<uint32_t>>(const std::function<void()>& meanwhile)>;

// What the model can do in a layer before its routed experts are there. The executor calls these in the order that
// keeps the drives and the processor busiest.
struct WorkBeforeExperts {
  // Runs the router, and calls `meanwhile` while its result is on the way back from the backend.
  std::function<std::vector<Route>(const std::function<void()>& meanwhile)> choose;
  ExpertPredictor predict_next_layer;  // It may not be called.
  // All of the layer that needs no routed expert.
  std::function<void()> run_shared_part;
};

// Everything that it is given must outlive it. One thread calls it.
class Executor {
 public:
  Executor(const ModelConfig& config, const Catalogue& catalogue, WeightStore& store, Backend& backend,
           TrunkLayout layout = {}, const SideBackends& side = {});
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Holds the activations and the sequences' states, and runs norms, attention and routers.
  Backend& backend() { return backend_; }

  // The model names each tensor of the trunk once, and then calls load(). The matrices are filled only then.
  WideMatrix wide_matrix(const std::string& name);
  Matrix narrow_matrix(const std::string& name);
  std::vector<float> read_floats(const std::string& name);
  const float* keep_floats(std::span<const float> values);
  void load(const ByteProgress& progress);

  // For the model, in a pass.

  // Runs `pass`, and leaves no read or copy under way if that fails.
  void run_pass(size_t rows, const std::function<void()>& pass);
  // The embedding table stays on disk, since a pass needs only a few of its rows.
  void embed(std::span<const TokenId> tokens, Rows output);
  // Asks for a layer's experts, and returns the routes. run_experts() must follow.
  std::vector<Route> start_experts(size_t layer, const WorkBeforeExperts& work);
  // Each row of `output` gets the sum of its routes' experts, added in ascending number. `scratch` has a row for each
  // route.
  void run_experts(std::span<const Route> routes, Rows input, Rows output, Rows scratch);
  // Reads a layer's likely experts if that pays.
  void read_ahead(size_t layer, const ExpertPredictor& predict);
  // All the time so far that it has waited for the drives.
  double read_wait_seconds() const;

  // For the engine, between passes.

  // Loads the wide matrices anew, unless they have this layout. If that fails, no pass can follow until it has
  // succeeded.
  void arrange_trunk(const TrunkLayout& layout);
  // Frees the wide matrices, for something that needs their memory before they are arranged anew.
  void unload_trunk();
  bool has_trunk() const;
  bool has_layout(const TrunkLayout& layout) const;
  const ReadCounters& trunk_counters() const;
  // Later passes read the same weights from here.
  void use_store(WeightStore& store);
  ExpertSupply& experts() { return *experts_; }
  // Once before the first pass, if the CPU helps a GPU. Without `given`, it measures the rates that divide their work.
  void set_host_rates(const std::optional<HostRates>& given);
  // Once, after load(). Later passes are shared with these hosts. Returns the bytes of the trunk that they now hold.
  uint64_t share_with(HostGroup& hosts, const ByteProgress& progress);

  // For a host that helps the first one, in a pass. `deal` has a rank for each of the layer's experts.

  void keep_to(size_t layer, std::span<const uint8_t> deal, size_t rank);
  // After experts().request(). `deliver` gets the results of each of its own experts once, in the order of the rows. It
  // gets them as they are made for as long as `takes_early` says so.
  using Delivery = std::function<void(uint32_t expert, Rows results)>;
  void run_own_experts(size_t layer, std::span<const uint32_t> chosen, Rows input, Rows scratch,
                       const Delivery& deliver, const std::function<bool()>& takes_early);

 private:
  void divide_host_work(size_t rows, uint64_t trunk_read_bytes);
  void ask_for_experts(size_t layer, std::span<const uint32_t> experts, bool is_guess);
  void compute_experts(const Dispatch& dispatch, Rows input, Rows scratch, const Delivery& on_queued);
  void share_cores();

  const ModelConfig& config_;
  const Catalogue& catalogue_;
  WeightStore* store_;
  Backend& backend_;
  std::unique_ptr<SideWork> side_;  // Null if the backend works alone.

  std::unique_ptr<WeightArena> loading_;  // Until load().
  TrunkLayout first_layout_;
  std::vector<std::unique_ptr<Buffer>> fixed_part_;
  std::unique_ptr<WideMatrices> wide_;
  std::unique_ptr<ExpertSupply> experts_;
  HostGroup* hosts_ = nullptr;
  HostGroup* pass_hosts_ = nullptr;  // Null unless they take part in this pass.
};

inline GluCaps glu_caps(const ModelConfig& config) { return {config.gate_cap, config.up_cap}; }

}  // namespace millrace
