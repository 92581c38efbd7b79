#pragma once

#include "install/placement/place.h"
#include "install/placement/placement_files.h"

namespace millrace {

// The manifest's sizes, and those of all other extents that packing would shorten by a page. It reads the latter.
PackedSizes survey_packed_sizes(const PlacementFiles& files, const PlaceRequest& request);

}  // namespace millrace
