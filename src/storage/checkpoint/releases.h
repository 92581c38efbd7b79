// The models that Moonshot has released, and the revisions that Millrace pins.
#pragma once

#include <array>

#include "storage/checkpoint/config.h"

namespace millrace {

struct PinnedRepository {
  std::string_view name;
  std::string_view commit;
};

struct Release {
  ModelFamily family;
  std::string_view short_name;  // For --model.
  std::string_view title;
  PinnedRepository weights;
  PinnedRepository dspark;
};

// In the order of ModelFamily.
inline constexpr std::array<Release, 2> kReleases = {{
    {ModelFamily::kK3,
     "k3",
     "Kimi K3",
     {"moonshotai/Kimi-K3", "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"},
     {"Inferact/Kimi-K3-DSpark", "cf6b8244620e7ea4b0651d214f28e89eac75bed6"}},
    {ModelFamily::kK31Pro,
     "k3.1-pro",
     "Kimi K3.1 Pro",
     {"moonshotai/Kimi-K3.1-Pro", "80aff651e9b2d2f5b9f70f92a0a7a77054418e16"},
     {"Inferact/Kimi-K3.1-Pro-DSpark", "e4e6e6261e9f8b6d5f249f9627eb6b109d762d5f"}},
}};

constexpr const Release& release_of(ModelFamily family) { return kReleases.at(static_cast<size_t>(family)); }

}  // namespace millrace
