// What `plan` prints.
#pragma once

#include "measure/forecast.h"

namespace millrace {

std::string forecast_text(const Forecast& forecast, double line_bytes_per_second);
std::string forecast_json(const Forecast& forecast, double line_bytes_per_second);

}  // namespace millrace
