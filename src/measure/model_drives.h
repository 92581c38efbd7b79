#pragma once

#include "base/cancellation.h"
#include "storage/drives/drive.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// The summed rate of the drives that hold a model's experts, all reading their files at once: the best of a few read
// sizes and queue depths. It takes some seconds, and less for a small model.
double measure_model_drives(const StoredModel& model, const Cancellation& cancellation);

// The rate at which these drives and the cores deliver checked experts through the scheduler, with nothing else to do.
// It takes a fraction of a second.
double measure_checked_bytes_per_second(const StoredModel& model, const WeightMap& map,
                                        std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation);

}  // namespace millrace
