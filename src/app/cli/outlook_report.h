// The part of `plan` that settles a purchase.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "measure/forecast.h"

namespace millrace {

std::string outlook_text(const Forecast& forecast, double line_bytes_per_second);
nlohmann::ordered_json outlook_json(const Forecast& forecast, double line_bytes_per_second);

}  // namespace millrace
