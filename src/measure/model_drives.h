#pragma once

#include "base/cancellation.h"
#include "storage/stored_model.h"

namespace millrace {

// The summed rate of the drives that hold a model's experts, all reading their files at once: the best of a few read
// sizes and queue depths. It takes some seconds, and less for a small model.
double measure_model_drives(const StoredModel& model, const Cancellation& cancellation);

}  // namespace millrace
