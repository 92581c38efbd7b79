#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace millrace {

struct DriveCounters {
  uint64_t bytes_read = 0;
  double busy_seconds = 0;  // With a read in flight.
  uint64_t layers_finished_last = 0;
  uint64_t faults = 0;
  uint64_t stragglers = 0;  // Reads that were asked of another drive as well.
};

struct HostCounters {
  std::string name;
  uint64_t experts_needed = 0;
  uint64_t cache_hits = 0;
  uint64_t bytes_read = 0;
  double read_wait_seconds = 0;
  double awaited_seconds = 0;  // By the first host.
  uint64_t trunk_bytes_multiplied = 0;
  uint64_t network_bytes_in = 0;
  uint64_t network_bytes_out = 0;
};

// Totals since the weights were opened. Subtract two to get a stretch of work.
struct ReadCounters {
  uint64_t experts_needed = 0;  // Once for each pass.
  uint64_t cache_hits = 0;
  uint64_t expert_bytes_read = 0;  // Of the experts that were needed and not cached, as stored.

  uint64_t experts_read_ahead = 0;  // Those whose reading began before their layer had routed.
  uint64_t experts_read_ahead_in_vain = 0;
  uint64_t bytes_read_in_vain = 0;

  // With a Link. Of `cache_hits`, the first are those that needed no upload.
  uint64_t gpu_cache_hits = 0;
  uint64_t expert_bytes_uploaded = 0;    // Of the experts that were needed and not on the GPU.
  uint64_t bytes_uploaded_early = 0;     // The part of those that was sent before their layer had routed.
  uint64_t bytes_uploaded_in_vain = 0;   // Sent early and not needed.
  uint64_t expert_bytes_downloaded = 0;  // From the GPU's cache to the host's.

  uint64_t trunk_bytes_read = 0;      // Of the part of the trunk that streams from the drives.
  uint64_t trunk_bytes_uploaded = 0;  // Of the part that crosses a Link in every pass.

  // Beside a GPU: what the CPU multiplied, which therefore crossed no link.
  uint64_t trunk_bytes_on_cpu = 0;
  uint64_t expert_bytes_on_cpu = 0;

  uint64_t gpu_waits = 0;  // See Gpu::count_waits().
  double wait_seconds = 0;
  uint64_t layers_read = 0;  // Layers that needed a drive.
  std::vector<DriveCounters> drives;
  // Of a group, by rank. Its needs, hits, bytes of experts and waits are in the totals above too.
  std::vector<HostCounters> hosts;

  double hit_rate() const;
  double read_ahead_precision() const;
};

ReadCounters operator+(ReadCounters left, const ReadCounters& right);
ReadCounters operator-(ReadCounters later, const ReadCounters& earlier);

}  // namespace millrace
