#pragma once

#include "install/placement/mover.h"
#include "install/placement/planner.h"

// The steps that lead from the drives that the user named to a plan, in the order in which they are taken.
namespace millrace {

// The request's drives, as absolute paths.
std::vector<std::filesystem::path> checked_paths(const PlaceRequest& request);

// For a command that was given no drives. Fails if one is missing, unless its path is among `replaced`.
std::vector<DriveRequest> drives_as_placed(const Inventory& inventory,
                                           std::span<const std::filesystem::path> replaced = {});

// Drives that a kill left without their label.
void forget_unlabelled_drives(PlacementFiles& files, bool dry_run);

// One for each of the manifest's drives, to which it adds the new ones. A known drive is not measured again, so that
// the wobble of a measurement moves nothing.
std::vector<PlanDrive> rate_drives(PlacementFiles& files, const PlaceRequest& request,
                                   const std::vector<std::filesystem::path>& paths);

// What is free, what the placement holds already, and what --move will free. Folders on one file system share that.
void measure_capacities(PlacementFiles& files, bool move, std::vector<PlanDrive>& drives);

// Records the drives and copies in the manifest in memory. An extent that is not wanted gets no home.
PlacementPlan make_plan(PlacementFiles& files, const PlaceRequest& request, const std::vector<PlanDrive>& drives,
                        const PackedSizes& packed, const std::function<bool(size_t extent)>& is_wanted);

}  // namespace millrace
