#include "storage/reading/read_counters.h"

#include <algorithm>

#include "base/units.h"

namespace millrace {
namespace {

template <typename Apply>
void combine(ReadCounters& into, const ReadCounters& other, Apply apply) {
  apply(into.experts_needed, other.experts_needed);
  apply(into.cache_hits, other.cache_hits);
  apply(into.expert_bytes_read, other.expert_bytes_read);
  apply(into.experts_read_ahead, other.experts_read_ahead);
  apply(into.experts_read_ahead_in_vain, other.experts_read_ahead_in_vain);
  apply(into.bytes_read_in_vain, other.bytes_read_in_vain);
  apply(into.gpu_cache_hits, other.gpu_cache_hits);
  apply(into.expert_bytes_uploaded, other.expert_bytes_uploaded);
  apply(into.bytes_uploaded_early, other.bytes_uploaded_early);
  apply(into.bytes_uploaded_in_vain, other.bytes_uploaded_in_vain);
  apply(into.expert_bytes_downloaded, other.expert_bytes_downloaded);
  apply(into.trunk_bytes_read, other.trunk_bytes_read);
  apply(into.trunk_bytes_uploaded, other.trunk_bytes_uploaded);
  apply(into.trunk_bytes_on_cpu, other.trunk_bytes_on_cpu);
  apply(into.expert_bytes_on_cpu, other.expert_bytes_on_cpu);
  apply(into.gpu_waits, other.gpu_waits);
  apply(into.wait_seconds, other.wait_seconds);
  apply(into.layers_read, other.layers_read);
  into.drives.resize(std::max(into.drives.size(), other.drives.size()));
  for (size_t drive = 0; drive < other.drives.size(); ++drive) {
    apply(into.drives[drive].bytes_read, other.drives[drive].bytes_read);
    apply(into.drives[drive].busy_seconds, other.drives[drive].busy_seconds);
    apply(into.drives[drive].layers_finished_last, other.drives[drive].layers_finished_last);
    apply(into.drives[drive].faults, other.drives[drive].faults);
    apply(into.drives[drive].stragglers, other.drives[drive].stragglers);
  }
  into.hosts.resize(std::max(into.hosts.size(), other.hosts.size()));
  for (size_t rank = 0; rank < other.hosts.size(); ++rank) {
    HostCounters& host = into.hosts[rank];
    const HostCounters& more = other.hosts[rank];
    host.name = more.name;
    for (const auto count :
         {&HostCounters::experts_needed, &HostCounters::cache_hits, &HostCounters::bytes_read,
          &HostCounters::trunk_bytes_multiplied, &HostCounters::network_bytes_in, &HostCounters::network_bytes_out}) {
      apply(host.*count, more.*count);
    }
    apply(host.read_wait_seconds, more.read_wait_seconds);
    apply(host.awaited_seconds, more.awaited_seconds);
  }
}

}  // namespace

double ReadCounters::hit_rate() const { return ratio(cache_hits, experts_needed); }

double ReadCounters::read_ahead_precision() const {
  return ratio(experts_read_ahead - experts_read_ahead_in_vain, experts_read_ahead);
}

ReadCounters operator+(ReadCounters left, const ReadCounters& right) {
  combine(left, right, [](auto& total, auto more) { total += more; });
  return left;
}

ReadCounters operator-(ReadCounters later, const ReadCounters& earlier) {
  combine(later, earlier, [](auto& total, auto before) { total -= before; });
  return later;
}

}  // namespace millrace
