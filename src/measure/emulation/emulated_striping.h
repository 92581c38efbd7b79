#pragma once

#include <memory>
#include <span>

#include "storage/reading/stored_model.h"

namespace millrace {

// The model as `place` would lay it over drives of these rates, with no byte copied: each extent has the drives that
// the planner gives it, and every home leads to where the extent really is. It reads the model once if that has no
// checksums.
std::shared_ptr<const WeightMap> emulate_striping(const StoredModel& model, std::span<const double> bytes_per_second,
                                                  size_t copies, const ByteProgress& progress);

}  // namespace millrace
