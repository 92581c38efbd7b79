// Which experts each host stores.
#pragma once

#include "compute/hosts/dealer.h"

namespace millrace {

// How many homes an expert has where there is room. More hosts need more for their layers to come out even.
double usual_copies(size_t hosts);

struct HostRoom {
  double bytes_per_second = 1;
  double most_share = 1;  // Of all experts, with those that it has.
  bool is_whole = false;  // It has them all already.
};

// The share of the experts for each, in proportion to the rates as far as the room allows. Less than 1 in all means
// that they do not fit.
std::vector<double> divide_shares(std::span<const HostRoom> hosts, double copies);

// Adds to what the hosts have of one layer, `held[host][expert]`, until every expert has a home and each host about its
// share. A second call adds nothing, even if the shares have changed a little.
void fill_shares(std::span<const double> shares, uint64_t layer, std::vector<std::vector<Possession>>& held);

}  // namespace millrace
