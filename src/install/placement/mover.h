#pragma once

#include <vector>

#include "install/placement/place.h"
#include "install/placement/placement_files.h"

namespace millrace {

// Where each extent is to be, and in which form.
struct PlacementPlan {
  std::vector<DriveSet> homes;
  PackedSizes packed;

  // The homes that must be written.
  DriveSet takers(const Manifest& manifest, size_t extent) const {
    return packed[extent] == manifest.packed[extent] ? homes[extent] & ~manifest.homes_of(extent) : homes[extent];
  }
};

// What a plan leaves free on each file system: room for manifests, and for the file system's own needs.
uint64_t reserve_bytes(const ExtentGrid& grid);

// Brings every extent to its planned drives, a batch at a time: copy, sync, verify, commit, and only then free what
// the batch replaced. Returns false if a running model kept something from being freed.
bool carry_out_plan(PlacementFiles& files, const PlacementPlan& plan, const PlaceRequest& request,
                    const std::string& activity);

}  // namespace millrace
