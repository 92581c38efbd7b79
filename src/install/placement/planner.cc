#include "install/placement/planner.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <tuple>

#include "base/error.h"
#include "base/random.h"

namespace millrace {
namespace {

std::vector<double> unlimited_shares(std::span<const double> rates, size_t homes) {
  std::vector<Claim> claims;
  for (const double rate : rates) claims.push_back({rate, 0, 1});
  return divide_within_bounds(static_cast<double>(homes), claims);
}

}  // namespace

std::vector<double> divide_within_bounds(double total, std::span<const Claim> claims) {
  std::vector<double> parts(claims.size());
  const auto sum_at = [&](double exponent) {
    double sum = 0;
    for (size_t index = 0; index < claims.size(); ++index) {
      const Claim& claim = claims[index];
      sum += parts[index] = std::max(claim.least, std::min(claim.most, claim.weight * std::exp2(exponent)));
    }
    return sum;
  };
  // Bisects the logarithm of the factor from weights to parts.
  double low = -200;
  double high = 200;
  for (int step = 0; step < 64; ++step) {
    const double middle = (low + high) / 2;
    (sum_at(middle) < total ? low : high) = middle;
  }
  sum_at(high);
  return parts;
}

Shares divide_among_drives(std::span<const double> rates, std::span<const double> room, size_t base_homes,
                           double base_bytes, double extra_bytes) {
  const std::vector<double> ideal_base = unlimited_shares(rates, base_homes);
  const std::vector<double> ideal_extra = unlimited_shares(rates, base_homes + 1);
  const double extra_stored = extra_bytes * static_cast<double>(base_homes + 1);

  // Totals come first: any that fit can be split between the two kinds, but one kind's best shares may leave no room
  // for the other.
  std::vector<Claim> claims;
  claims.reserve(rates.size());
  for (size_t drive = 0; drive < rates.size(); ++drive) {
    claims.push_back({ideal_base[drive] * base_bytes + ideal_extra[drive] * extra_bytes, 0,
                      std::min(room[drive], base_bytes + extra_bytes)});
  }
  const std::vector<double> totals =
      divide_within_bounds(base_bytes * static_cast<double>(base_homes) + extra_stored, claims);
  for (size_t drive = 0; drive < rates.size(); ++drive) {
    const double total = totals[drive];
    claims[drive] = {total > 0 ? ideal_extra[drive] * total / claims[drive].weight : 0,
                     std::max(0.0, total - base_bytes), std::min(total, extra_bytes)};
  }
  const std::vector<double> extra = divide_within_bounds(extra_stored, claims);

  Shares shares;
  for (size_t drive = 0; drive < rates.size(); ++drive) {
    shares.base.push_back(base_bytes > 0 ? (totals[drive] - extra[drive]) / base_bytes : 0);
    shares.extra.push_back(extra_bytes > 0 ? extra[drive] / extra_bytes : 0);
  }
  return shares;
}

namespace {

// Shares are met within every run of this many extents, or every weight if it is shorter.
constexpr size_t kRunExtents = 64;

// These count extents.
constexpr double kMostCarried = 2.5;  // Of one run's rounding error into the next.
constexpr double kMixingNoise = 1.5;  // Without it, drives would pair up in a fixed pattern.
constexpr double kToleratedGap = 7;   // Between two drives' errors; more than rounding leaves.
constexpr uint64_t kSlack = 16;

// For each drive, the bytes by which it is short of its share.
using Debts = std::array<double, kMaxRecordedDrives>;

// `set` is not empty.
template <typename Score>
size_t best_of(DriveSet set, Score score) {
  size_t best = 0;
  double best_score = -std::numeric_limits<double>::infinity();
  for_each_drive(set, [&](size_t drive) {
    if (const double value = score(drive); value > best_score) std::tie(best, best_score) = std::pair(drive, value);
  });
  return best;
}

// Spreads weights that have the same number of homes by error diffusion: what a drive gets too little of one run, it
// is owed in the next.
class Spreader {
 public:
  Spreader(const ExtentGrid& grid, const PackedSizes& packed, std::span<const ShardSegment* const> segments,
           const std::vector<double>& shares, size_t copies, std::vector<DriveSet>& homes)
      : grid_(grid),
        packed_(packed),
        shares_(shares),
        copies_(copies),
        homes_(homes),
        unit_(static_cast<double>(grid.extent_bytes())) {
    for (size_t drive = 0; drive < shares.size(); ++drive) {
      if (shares[drive] > 1e-9) usable_ |= only_drive(drive);
    }
    for (const ShardSegment* segment : segments) {
      for (size_t first = segment->extents.first; first < segment->extents.end; first += kRunExtents) {
        runs_.push_back({segment, {first, std::min(first + kRunExtents, segment->extents.end)}});
      }
    }
  }

  void spread() {
    if (runs_.empty()) return;
    require(count_drives(usable_) >= copies_, "each copy has a drive");
    complete_homes();
    shift_to_short_drives();
    // Totals can be right while single weights are lopsided, as when an interrupted plan was replaced by another.
    shift(usable_, usable_, [&](double giver, double taker, double) { return taker - giver > kToleratedGap * unit_; });
  }

 private:
  struct Run {
    const ShardSegment* segment;
    IndexRange extents;
  };

  double bytes_of(const Run& run, size_t extent) const {
    return static_cast<double>(paged_bytes(packed_.stored(extent, grid_.range_of(*run.segment, extent))));
  }

  void add_debts(const Run& run, Debts& debts) const {
    double run_bytes = 0;
    for (size_t extent = run.extents.first; extent < run.extents.end; ++extent) {
      const double bytes = bytes_of(run, extent);
      run_bytes += bytes;
      for_each_drive(homes_[extent] & usable_, [&](size_t drive) { debts[drive] -= bytes; });
    }
    for_each_drive(usable_, [&](size_t drive) { debts[drive] += shares_[drive] * run_bytes; });
  }

  // Gives every extent the right number of homes, and moves none.
  void complete_homes() {
    Debts debts{};
    for (const Run& run : runs_) {
      Debts owed{};
      add_debts(run, owed);
      double open_bytes = 0;
      for (size_t extent = run.extents.first; extent < run.extents.end; ++extent) {
        DriveSet& homes = homes_[extent] &= usable_;
        while (count_drives(homes) > copies_) {
          const size_t fullest = best_of(homes, [&](size_t drive) { return -(debts[drive] + owed[drive]); });
          homes &= ~only_drive(fullest);
          owed[fullest] += bytes_of(run, extent);
        }
        open_bytes += bytes_of(run, extent) * static_cast<double>(copies_ - count_drives(homes));
      }
      // The amount owed is spread over the run, so that consecutive extents alternate between drives.
      for (size_t extent = run.extents.first; extent < run.extents.end; ++extent) {
        const size_t open = copies_ - count_drives(homes_[extent]);
        if (open == 0) continue;
        const double bytes = bytes_of(run, extent);
        const double due = bytes * static_cast<double>(open) / open_bytes;
        for_each_drive(usable_, [&](size_t drive) { debts[drive] += owed[drive] * due; });
        add_homes(extent, bytes, debts);
      }
      for_each_drive(usable_, [&](size_t drive) {
        const double debt = debts[drive] + (open_bytes > 0 ? 0 : owed[drive]);
        debts[drive] = std::clamp(debt, -kMostCarried * unit_, kMostCarried * unit_);
      });
    }
  }

  void add_homes(size_t extent, double bytes, Debts& debts) {
    Random random(0, extent);
    const double noise = copies_ > 1 ? kMixingNoise * bytes : 0;
    while (count_drives(homes_[extent]) < copies_) {
      const size_t taker =
          best_of(usable_ & ~homes_[extent], [&](size_t drive) { return debts[drive] + noise * random.uniform(); });
      homes_[extent] |= only_drive(taker);
      debts[taker] -= bytes;
    }
  }

  // Only from drives that hold too much in all, to drives that hold too little: no move is then wasted.
  void shift_to_short_drives() {
    Debts totals{};
    for (const Run& run : runs_) add_debts(run, totals);
    const auto [least, most] = std::minmax_element(totals.begin(), totals.end());
    if (*most - *least <= kToleratedGap * unit_) return;
    DriveSet takers = 0;
    for_each_drive(usable_, [&](size_t drive) { takers |= totals[drive] > 0 ? only_drive(drive) : 0; });
    shift(usable_ & ~takers, takers,
          [](double giver, double taker, double bytes) { return giver < 0 && taker > 0 && taker - giver > bytes; });
  }

  template <typename IsWorthIt>
  void shift(DriveSet givers, DriveSet takers, IsWorthIt is_worth_it) {
    Debts debts{};
    // Scatters the moves over a run. It is a prime longer than any, so it meets every extent.
    constexpr size_t kStride = 89;
    for (const Run& run : runs_) {
      add_debts(run, debts);
      for (size_t step = 0; step < run.extents.size(); ++step) {
        const size_t extent = run.extents.first + step * kStride % run.extents.size();
        const double bytes = bytes_of(run, extent);
        for (DriveSet& homes = homes_[extent]; (homes & givers) != 0 && (takers & ~homes) != 0;) {
          const size_t giver = best_of(homes & givers, [&](size_t drive) { return -debts[drive]; });
          const size_t taker = best_of(takers & ~homes, [&](size_t drive) { return debts[drive]; });
          if (!is_worth_it(debts[giver], debts[taker], bytes)) break;
          homes ^= only_drive(giver) | only_drive(taker);
          debts[giver] += bytes;
          debts[taker] -= bytes;
        }
      }
    }
  }

  const ExtentGrid& grid_;
  const PackedSizes& packed_;
  const std::vector<double>& shares_;
  size_t copies_;
  std::vector<DriveSet>& homes_;
  double unit_;
  DriveSet usable_ = 0;
  std::vector<Run> runs_;
};

// In the order in which they deserve a home beyond `base_homes`. Without counts, every layer gets as many.
std::vector<const ShardSegment*> rank_segments(const ExtentGrid& grid, const std::vector<DriveSet>& homes,
                                               size_t base_homes, const UsageCounts* usage) {
  const auto rank = [&](const ShardSegment* segment) {
    const bool is_expert = segment->kind == ShardSegment::Kind::kExpert;
    const uint64_t uses = is_expert && usage != nullptr ? usage->at(segment->layer, segment->expert) : 0;
    return std::tuple(count_drives(homes[segment->extents.first]) <= base_homes, !is_expert, ~uses, segment->expert,
                      segment->extents.first);
  };
  std::vector<const ShardSegment*> ranked;
  for (const ShardSegment& segment : grid.segments()) ranked.push_back(&segment);
  std::sort(ranked.begin(), ranked.end(), [&](auto* left, auto* right) { return rank(left) < rank(right); });
  return ranked;
}

}  // namespace

uint64_t planning_slack_bytes(const ExtentGrid& grid) { return kSlack * grid.extent_bytes(); }

std::vector<DriveSet> plan_homes(const ExtentGrid& grid, std::span<const PlanDrive> drives, double copies,
                                 std::vector<DriveSet> homes, const UsageCounts* usage, const PackedSizes& packed) {
  require(drives.size() <= kMaxRecordedDrives && copies >= 1, "a plan has few drives and at least one copy");
  homes.resize(grid.size());
  const auto model_bytes = static_cast<double>(packed.room_for(grid));
  std::vector<double> rates;
  std::vector<double> room;
  for (const PlanDrive& drive : drives) {
    const uint64_t usable = drive.capacity_bytes - std::min(drive.capacity_bytes, planning_slack_bytes(grid));
    rates.push_back(drive.bytes_per_second);
    room.push_back(drive.bytes_per_second > 0 ? std::min(static_cast<double>(usable), model_bytes) : 0);
  }
  const double total_room = std::accumulate(room.begin(), room.end(), 0.0);
  if (copies == kCopiesThatFit) copies = std::clamp(total_room / model_bytes, 1.0, 2.0);
  // Half a byte allows for rounding.
  if (copies * model_bytes > total_room + 0.5) {
    fail("{:g} {} {}, but the drives have room for {}{}; add a drive or free some space", copies,
         copies == 1 ? "copy needs" : "copies need", format_bytes(static_cast<uint64_t>(copies * model_bytes)),
         format_bytes(static_cast<uint64_t>(total_room)), copies == 1 ? "" : ", as none holds a weight twice");
  }

  const auto base_homes = static_cast<size_t>(copies);
  std::vector<const ShardSegment*> ranked = rank_segments(grid, homes, base_homes, usage);
  auto split = ranked.begin();
  double extra_bytes = 0;
  for (; split != ranked.end(); ++split) {
    const double more_bytes = extra_bytes + static_cast<double>(packed.room_for(grid, **split));
    if (more_bytes > (copies - std::floor(copies)) * model_bytes + 0.5) break;
    extra_bytes = more_bytes;
  }
  std::sort(ranked.begin(), split);
  std::sort(split, ranked.end());
  const Shares shares = divide_among_drives(rates, room, base_homes, model_bytes - extra_bytes, extra_bytes);
  Spreader(grid, packed, {ranked.begin(), split}, shares.extra, base_homes + 1, homes).spread();
  Spreader(grid, packed, {split, ranked.end()}, shares.base, base_homes, homes).spread();
  return homes;
}

}  // namespace millrace
