// What commands print about a group of hosts.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "install/setup/shares.h"
#include "measure/forecast.h"

namespace millrace {

nlohmann::ordered_json hosts_json(std::span<const HostCounters> hosts);
std::string host_line(size_t rank, const HostCounters& host);

std::string shares_text(std::span<const HostShare> shares);

// Of the group, if there is one, and of what another host would add.
std::string group_forecast_text(const Forecast& forecast);
nlohmann::ordered_json group_forecast_json(const Forecast& forecast);

}  // namespace millrace
