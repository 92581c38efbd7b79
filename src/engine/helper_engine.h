// What computes on a helping host: its processors, drives and caches, with no trunk and no sequence.
#pragma once

#include "compute/executor/remote_tiles.h"
#include "engine/engine.h"

namespace millrace {

class HelperEngine {
 public:
  // The options' network and the tiles must outlive it. The budget is what the tiles leave.
  HelperEngine(const EngineOptions& options, StoredModel model, const HeldTiles& tiles);

  size_t most_rows() const { return plan_.rows_per_pass(0); }
  // Answers the first host until it ends the pass that this message begins.
  void run_pass(Received& beginning);

 private:
  void make_room(size_t rows, bool drops_caches);
  void take_request(Received& request);
  void compute_layer(Received& input);
  void send_news(double compute_seconds);

  Network& network_;
  const HeldTiles& tiles_;
  StoredModel stored_;
  Processors processors_;
  MemoryPlan plan_;
  WeightStore store_;
  Executor executor_;
  std::unique_ptr<Backend> tile_cpu_;  // Null unless a GPU is the main processor.
  std::unique_ptr<Buffer> rows_;

  size_t layer_ = 0;
  std::vector<uint32_t> chosen_;
};

}  // namespace millrace
