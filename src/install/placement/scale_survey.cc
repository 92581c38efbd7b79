#include "install/placement/scale_survey.h"

namespace millrace {

PackedSizes survey_packed_sizes(const PlacementFiles& files, const PlaceRequest& request) {
  const Manifest& manifest = files.manifest;
  const auto saves_a_page = [](const ShardRange& range, uint64_t size_bytes) {
    return paged_bytes({range.shard, range.offset, size_bytes}) < paged_bytes(range);
  };
  std::vector<size_t> candidates;
  uint64_t candidate_bytes = 0;
  manifest.grid.for_each([&](size_t extent, const ShardRange& range) {
    // Nothing but a checksum can show that an expansion was right.
    if (manifest.packed[extent] > 0 || manifest.checksums.extents[extent] == kUnknownChecksum) return;
    if (manifest.homes_of(extent) == 0) return;
    const uint64_t scale_count = files.scales_of(extent).count;
    if (!saves_a_page(range, range.size_bytes - scale_count + scale_count / 8)) return;
    candidates.push_back(extent);
    candidate_bytes += range.size_bytes;
  });

  std::vector<uint32_t> sizes(candidates.size());
  BulkWorkers workers(candidate_bytes, request.progress("reading scales"), request.threads);
  workers.for_each({0, candidates.size()}, [&](size_t index, const HostMemory& buffer) {
    const size_t extent = candidates[index];
    const ShardRange range = manifest.grid.range_of(extent);
    const uint32_t size_bytes = pack_scales(files.read_good_copy(extent, buffer).bytes, files.scales_of(extent));
    if (saves_a_page(range, size_bytes)) sizes[index] = size_bytes;
    return range.size_bytes;
  });
  PackedSizes packed = manifest.packed;
  for (size_t index = 0; index < candidates.size(); ++index) packed.set(candidates[index], sizes[index]);
  return packed;
}

}  // namespace millrace
