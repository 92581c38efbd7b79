#include "measure/emulation/emulated_striping.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "install/placement/planner.h"
#include "storage/formats/extent_io.h"

namespace millrace {
namespace {

class EmulatedStriping final : public WeightMap {
 public:
  EmulatedStriping(const StoredModel& model, std::span<const double> rates, size_t copies, const ByteProgress& progress)
      : real_(model.map), grid_(model.catalogue), checksums_(grid_.size()) {
    const bool bypasses_cache = std::all_of(real_->drives().begin(), real_->drives().end(),
                                            [](const DriveInfo& drive) { return drive.bypasses_cache; });
    DriveKind kind = DriveKind::kPlain;
    for (const DriveInfo& drive : real_->drives()) kind = std::max(kind, drive.kind);
    if (kind > DriveKind::kLoose) fail("drives are emulated only for a whole model; run millrace setup --full first");
    std::vector<PlanDrive> plan;
    for (const double rate : rates) {
      require(rate > 0, "an emulated drive has a rate");
      plan.push_back({rate});
      drives_.push_back({fmt::format("emulated drive {}", plan.size()), bypasses_cache, rate, kind});
    }
    homes_ = plan_homes(grid_, plan, static_cast<double>(copies), {}, nullptr, real_packed_sizes());
    compute_missing_checksums(progress);
  }

  const std::vector<DriveInfo>& drives() const override { return drives_; }

  std::vector<Extent> extents_of(const ShardRange& range) const override {
    std::vector<Extent> extents = real_->extents_of(range);
    const IndexRange indices = grid_.extents_of(range);
    require(extents.size() == indices.size(), "the model has the usual extents");
    size_t index = indices.first;
    for (Extent& extent : extents) {
      const Home real = std::move(extent.homes.front());
      extent.homes.clear();
      for_each_drive(homes_[index], [&](size_t drive) {
        extent.homes.push_back({static_cast<uint32_t>(drive), real.file, real.offset, real.packed_bytes});
      });
      if (!extent.checksum) extent.checksum = checksums_[index];
      ++index;
    }
    return extents;
  }

  std::optional<InPlaceMemory> in_place_memory_of(const ShardRange& range) const override {
    return real_->in_place_memory_of(range);
  }
  void fail_read(const ShardRange& range, const std::string& failure) const override {
    real_->fail_read(range, failure);
  }

 private:
  PackedSizes real_packed_sizes() const {
    PackedSizes packed;
    for (const ShardSegment& segment : grid_.segments()) {
      if (segment.kind != ShardSegment::Kind::kExpert) continue;
      size_t index = segment.extents.first;
      for (const Extent& extent : real_->extents_of(segment.range))
        packed.set(index++, extent.homes.front().packed_bytes);
    }
    return packed;
  }

  void compute_missing_checksums(const ByteProgress& progress) {
    std::vector<size_t> missing;
    uint64_t missing_bytes = 0;
    for (const ShardSegment& segment : grid_.segments()) {
      if (segment.kind == ShardSegment::Kind::kFiller) continue;
      size_t index = segment.extents.first;
      for (const Extent& extent : real_->extents_of(segment.range)) {
        if (!extent.checksum) {
          missing.push_back(index);
          missing_bytes += extent.size_bytes;
        }
        ++index;
      }
    }
    if (missing.empty()) return;
    BulkWorkers(missing_bytes, progress).for_each({0, missing.size()}, [&](size_t task, const HostMemory& buffer) {
      const ShardRange range = grid_.range_of(missing[task]);
      const Home home = real_->extents_of(range).front().homes.front();
      checksums_[missing[task]] = checksum_of(read_extent(*home.file, home.offset, range.size_bytes, buffer));
      return range.size_bytes;
    });
  }

  std::shared_ptr<const WeightMap> real_;
  ExtentGrid grid_;
  std::vector<uint64_t> checksums_;  // Where the real map has none.
  std::vector<DriveInfo> drives_;
  std::vector<DriveSet> homes_;
};

}  // namespace

std::shared_ptr<const WeightMap> emulate_striping(const StoredModel& model, std::span<const double> bytes_per_second,
                                                  size_t copies, const ByteProgress& progress) {
  if (bytes_per_second.size() > kMaxDrives) {
    fail("{} drives are more than the limit of {}; emulate fewer", bytes_per_second.size(), kMaxDrives);
  }
  if (copies < 1 || copies > bytes_per_second.size()) {
    fail("{} copies do not go on {} drives; ask for at least one, and at most one for each drive", copies,
         bytes_per_second.size());
  }
  return std::make_shared<EmulatedStriping>(model, bytes_per_second, copies, progress);
}

}  // namespace millrace
