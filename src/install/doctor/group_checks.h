// The doctor's checks of a group of hosts.
#pragma once

#include "compute/hosts/network.h"
#include "install/doctor/doctor.h"

namespace millrace {

// On the first host, after its own checks: adds each helper's findings, and then those about them all together.
void check_group(Network& network, const DoctorRequest& request, bool checks_model, Findings& findings,
                 const Cancellation& cancellation);

// On a helper. The question says how deep the checks go.
Message diagnose_helper(Received& question, DoctorRequest request, const Cancellation& cancellation);

}  // namespace millrace
