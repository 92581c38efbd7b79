#pragma once

#include "install/doctor/audit.h"

namespace millrace {

// Writes good bytes over each copy: from another home, from the shard, or from the Hub. Bytes that fail the checksum
// are never written.
//
// It leaves alone a shard or a mirror that may hold other weights. It takes their copies out of `damage`, and returns a
// line for each, as an Error's.
std::vector<std::string> refill(const DoctorRequest& request, const StoredModel& model,
                                std::vector<DamagedCopy>& damage, DiskAccess& disk, const Cancellation& cancellation);

}  // namespace millrace
