#pragma once

#include <array>
#include <cstddef>

namespace millrace {

// Turns one drafter's confidence into the chance that K3 agrees, by how its recent drafts of like confidence fared.
class Acceptance {
 public:
  double chance(double confidence) const;
  void record(double confidence, bool was_right);
  // Called for each proposal, so that the record follows the text.
  void age();

 private:
  struct Tally {
    double trials = 0;
    double surprise = 0;  // Drafts that were right, less those that their confidence promised.
  };

  static constexpr std::array kBinEdges = {0.25, 0.45, 0.62, 0.76, 0.87, 0.94, 0.975};
  static size_t bin_of(double confidence);

  std::array<Tally, kBinEdges.size() + 1> tallies_;
};

}  // namespace millrace
