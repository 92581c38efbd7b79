// Giving each host of a group its share of the experts, from the first host's copy or from the Hub.
#pragma once

#include "compute/hosts/network.h"
#include "install/placement/place.h"

namespace millrace {

struct HostShare {
  std::string host;
  double bytes_per_second = 0;
  uint64_t bytes_before = 0;
  uint64_t bytes_after = 0;
};

struct ShareRequest {
  std::filesystem::path model_root;  // It has the trunk at least.
  std::optional<double> copies;      // By default, usual_copies().
  bool dry_run = false;

  std::function<double(uint64_t expert_bytes)> measure_drives;
  std::function<void(std::span<const HostShare>)> on_plan;
  StageProgress progress = no_progress;
  Notice notice;
};

// It removes nothing that a host had. After a kill, the same call goes on from the last whole layer.
void hand_out_shares(Network& network, const ShareRequest& request, const Cancellation& cancellation);

}  // namespace millrace
