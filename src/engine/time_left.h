#pragma once

#include <cstddef>

#include "base/units.h"

namespace millrace {

// Estimates when a prompt's passes will be done. The first layers of a pass say little, since the very first reads no
// experts, so the prompt's previous pass counts too. Earlier ones do not, because passes slow down as the context
// grows.
class TimeLeft {
 public:
  // To be called after every layer. `passes` counts this one and those that follow.
  double seconds_after_layer(size_t layers_done, size_t layers, size_t passes, double pass_seconds) {
    if (passes != expected_passes_) expected_passes_ = 0;
    const double layer_seconds = expected_passes_ > 0 ? ratio(previous_seconds_ + pass_seconds, layers + layers_done)
                                                      : ratio(pass_seconds, layers_done);
    if (layers_done == layers) {
      expected_passes_ = passes - 1;
      previous_seconds_ = pass_seconds;
    }
    return layer_seconds * static_cast<double>(passes * layers - layers_done);
  }

 private:
  size_t expected_passes_ = 0;  // If the next pass goes on with the same prompt.
  double previous_seconds_ = 0;
};

}  // namespace millrace
