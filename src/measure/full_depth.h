// The benchmark of a full-size synthetic stand-in, and its cases.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "measure/benchmark.h"
#include "measure/draft_trial.h"
#include "measure/emulation/emulated_drive.h"
#include "measure/stand_in.h"
#include "measure/workload.h"

namespace millrace {

// One machine, and one phase to time on it.
struct FullDepthCase {
  std::string name;
  std::vector<double> drive_bytes_per_second;
  // As in EngineOptions and StreamingOptions.
  std::optional<uint64_t> memory_bytes;
  std::optional<uint64_t> gpu_memory_bytes;
  std::optional<uint64_t> cache_bytes;
  std::optional<double> link_bytes_per_second;  // A faster link is slowed to this.
  // Routes keep to so few experts that the backend's own memory holds them all.
  bool is_resident = false;

  // With decode_tokens, those are timed, after the prompt and the warm-up. Without, the prompt is.
  size_t prompt_tokens = 1;
  size_t warm_up_tokens = 0;
  size_t decode_tokens = 0;
  size_t context_positions = 0;  // Of synthetic state, before the prompt.
  size_t clients = 1;            // Sequences that share each pass, each with a text of its own.
  bool is_batch = false;         // In place of `clients`, as many as the plan gives a batch.
  // Runs try_drafts() in place of the above, with decode_tokens passes for each kind of text.
  bool times_drafts = false;
  bool is_usual = true;  // Runs without being named.

  bool times_prompt() const { return decode_tokens == 0; }
  bool operator==(const FullDepthCase&) const = default;
};

// The standard cases. Those with equal budgets stand together, so that they can share one loaded engine.
std::vector<FullDepthCase> full_depth_cases();

// The cases that a user names. Each setting that is given replaces every case's own.
struct FullDepthChoice {
  std::vector<FullDepthCase> cases;  // By default, the usual ones.
  std::vector<double> drive_bytes_per_second;
  std::optional<double> link_bytes_per_second;
  std::optional<size_t> prompt_tokens;
  std::optional<size_t> warm_up_tokens;
  std::optional<size_t> decode_tokens;
};

// The engine's budgets and cache size replace each case's too. Throws an Error for a case that outgrows the context.
std::vector<FullDepthCase> choose_cases(const FullDepthChoice& choice, const EngineOptions& engine,
                                        const ModelConfig& config);

// The pool for a user who gives none. It is smaller where the engine needs the same memory for the trunk.
uint64_t default_pool_bytes(const Processors& processors, uint64_t available_bytes);

// For a user who names no case: drops those that this machine cannot play, with a notice.
void drop_cases_that_do_not_fit(std::vector<FullDepthCase>& cases, const Processors& processors,
                                const StandInOptions& stand_in, uint64_t available_bytes, const Notice& notice);

// The memory that the stand-in may take beside the largest of these cases' budgets.
uint64_t room_beside(std::span<const FullDepthCase> cases);

// The host's time in one layer, over all the timed passes.
struct LayerSeconds {
  double attention = 0;
  double feed_forward = 0;  // Includes the wait.
  double read_wait = 0;
};

struct FullDepthResult {
  FullDepthCase settings;
  std::string engine;  // Its description.
  MemoryPlan plan;     // For a batch, divided as in its passes.
  size_t clients = 1;
  std::vector<DriveInfo> drives;
  size_t routed_experts = 0;  // In each layer.

  std::optional<DraftTrial> drafts;  // In place of the timed phase.
  PhaseResult phase;
  PassWork work;
  double planned_seconds = 0;  // What `plan` predicts for the timed phase on this machine. 0 with several clients.
  std::vector<double> token_seconds;  // Of each timed decode pass.
  std::vector<LayerSeconds> layers;
  double busy_cores = 0;  // The process's processor time over the timed phase's length.

  // Before the timed phase.
  double load_seconds = 0;  // 0 if the case before has left its engine.
  double buffer_seconds = 0;
  double warm_up_seconds = 0;

  // What the cores can copy and check for these drives when they have no limit, with nothing else to do.
  double host_bytes_per_second = 0;
  double drive_lateness_seconds = 0;  // The worst drive's mean.

  uint64_t logits_checksum = 0;  // Of the last pass.
  // A short trial gave the logits that it gave in the first case. For a resident case: the timed run gave those of the
  // run that filled the cache.
  bool logits_agree = true;

  // With little to spare, the emulation itself may be what the case measures.
  bool host_is_limit() const {
    return !settings.is_resident && host_bytes_per_second < 1.1 * phase.drive_bytes_per_second;
  }
};

struct FullDepthProgress {
  std::function<void(const std::string& line)> status;
  std::function<ByteProgress(const std::string& activity)> of_bytes;
};

// Times an ordinary engine on a stand-in behind emulated drives, with generated routes.
class FullDepthBenchmark {
 public:
  // Measures the ceilings, then makes the stand-in. A case brings its own budgets and cache size.
  FullDepthBenchmark(EngineOptions engine, const StandInOptions& stand_in, const Cancellation& cancellation,
                     FullDepthProgress progress);

  const StandIn& stand_in() const { return stand_in_; }
  const Ceilings& ceilings() const { return ceilings_; }
  double start_up_seconds() const { return start_up_seconds_; }

  FullDepthResult run(const FullDepthCase& settings);

 private:
  // The stand-in as laid over drives of certain rates.
  struct Striping {
    std::shared_ptr<const WeightMap> map;
    double host_bytes_per_second = 0;
  };

  const Striping& striping_for(const std::vector<double>& rates);
  std::vector<std::unique_ptr<Drive>> make_emulated_drives(const WeightMap& map);
  void open(const Striping& striping, FullDepthResult& result);
  void plan_batch(FullDepthResult& result) const;
  size_t count_resident_experts(const FullDepthCase& settings) const;
  void limit_drives(std::span<const double> rates) const;
  std::vector<Workload::Pass> timed_run(const Workload& workload, FullDepthResult& result) const;
  void show(const std::string& activity, double share_done, size_t tokens, double seconds) const;
  double predict_seconds(const FullDepthResult& result, const Ceilings& ceilings, size_t context) const;
  void summarize(std::span<const Workload::Pass> passes, FullDepthResult& result) const;

  EngineOptions options_;
  uint64_t seed_;
  const Cancellation& cancellation_;
  FullDepthProgress progress_;
  Ceilings ceilings_;
  StandIn stand_in_;
  double start_up_seconds_ = 0;
  std::optional<uint64_t> shared_bytes_;  // What a GPU that reads in place can use, for the stand-in and the engine.
  std::map<std::vector<double>, Striping> stripings_;

  std::unique_ptr<Engine> engine_;
  std::vector<EmulatedDrive*> emulated_;  // The engine owns them.
  std::optional<uint64_t> trial_checksum_;
};

}  // namespace millrace
