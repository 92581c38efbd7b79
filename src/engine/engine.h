#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/cancellation.h"
#include "engine/memory_plan.h"
#include "model/model.h"
#include "storage/stored_model.h"

namespace millrace {

struct EngineOptions {
  std::filesystem::path model_root;
  std::string device = "auto";
  size_t threads = 0;    // 0 is one for each usable core.
  size_t pass_rows = 0;  // 0 is as many as memory allows.
};

// An opened checkpoint, with its drives, its backend and its trunk in memory.
class Engine {
 public:
  // `cancellation` stops loading and any later pass, and must outlive the engine.
  explicit Engine(const EngineOptions& options, const Cancellation& cancellation = Cancellation::never(),
                  const ByteProgress& progress = {});

  const ModelConfig& config() const { return stored_.config; }
  Model& model() { return model_; }
  const ExpertCounters& expert_counters() const { return experts_.counters(); }
  // One line on what computes and how the experts are read.
  std::string description() const;

  // The most rows of a pass while the context holds `positions`. Throws an Error if memory allows none.
  size_t rows_per_pass(size_t positions) const;

 private:
  EngineOptions options_;
  std::unique_ptr<Backend> backend_;
  StoredModel stored_;
  MemoryPlan plan_;
  ReadScheduler scheduler_;
  ExpertStream experts_;
  Model model_;
};

}  // namespace millrace
