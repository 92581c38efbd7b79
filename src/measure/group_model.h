// What further hosts do to a pass: how evenly its experts can be dealt, and what the network adds.
#pragma once

#include "compute/hosts/dealer.h"
#include "engine/memory_plan.h"
#include "measure/route_generator.h"

namespace millrace {

inline constexpr double kUsualNetworkBytesPerSecond = 2.5e9 / 8;
inline constexpr double kUsualNetworkLatencySeconds = 0.2e-3;

struct GroupShape {
  struct Host {
    double read_bytes_per_second = 0;
    uint64_t spare_memory_bytes = 0;  // Not counted for the first.
    std::optional<double> share;      // Of the experts, if it has some already.
  };

  std::vector<Host> hosts;
  double network_bytes_per_second = kUsualNetworkBytesPerSecond;
  double latency_seconds = kUsualNetworkLatencySeconds;
};

struct GroupPass {
  double read_bytes_per_second = 0;  // Of the group, with each layer as slow as its busiest host.
  double first_share = 1;            // Of the experts' arithmetic.
  uint64_t remote_trunk_bytes = 0;
  double network_bytes = 0;
  double network_seconds = 0;
  double exposed_network_seconds = 0;  // The part that no read hides.
};

class GroupModel {
 public:
  GroupModel(const ModelConfig& config, const MemoryPlan& plan, GroupShape shape);

  size_t further_cache_slots() const { return further_cache_slots_; }
  // It deals generated routes as a run would.
  GroupPass pass(RouteGenerator& generator, size_t rows, double hit_rate) const;

 private:
  const ModelConfig& config_;
  GroupShape shape_;
  std::vector<std::vector<Possession>> held_;
  size_t further_cache_slots_ = 0;
  uint64_t remote_trunk_bytes_ = 0;
  size_t remote_matrices_ = 0;
  size_t remote_floats_per_row_ = 0;
};

}  // namespace millrace
