#include "compute/hosts/dealer.h"

#include <algorithm>

namespace millrace {
namespace {

// Few guesses are read whole by the time that the routes come.
constexpr double kShareLeftOfAGuess = 0.9;
// Among more experts, single moves leave little to gain.
constexpr size_t kMostExpertsForChains = 64;

class Dealer {
 public:
  Dealer(std::span<const DealtHost> hosts, std::span<const uint32_t> chosen, const Deal& guessed)
      : hosts_(hosts), guessed_(guessed), rows_(hosts[0].experts.size()), deal_(rows_.size(), kNoHost) {
    for (const uint32_t expert : chosen) {
      if (rows_[expert]++ == 0) needed_.push_back({expert, homes_of(expert)});
    }
    for (const DealtHost& host : hosts) loads_.push_back({host.other_read_seconds});
  }

  Dealing deal() && {
    std::ranges::stable_sort(needed_, {}, [](const Needed& needed) { return needed.homes.size(); });
    for (const auto& [expert, homes] : needed_) {
      const uint32_t number = expert;
      place(expert,
            std::ranges::min(homes, {}, [&](size_t host) { return (loads_[host] + cost(number, host)).rank(); }));
    }
    for (size_t round = 0; round < needed_.size() && relieve(busiest()); ++round) continue;
    const double seconds = loads_[busiest()].seconds();
    return {std::move(deal_), seconds};
  }

 private:
  struct Needed {
    uint32_t expert = 0;
    std::vector<size_t> homes;
  };

  // Experts are computed and sent while others are read.
  struct Load {
    double read_seconds = 0;
    double compute_seconds = 0;

    Load operator+(Load more) const {
      return {read_seconds + more.read_seconds, compute_seconds + more.compute_seconds};
    }
    Load operator-(Load less) const { return *this + Load{-less.read_seconds, -less.compute_seconds}; }
    double seconds() const { return std::max(read_seconds, compute_seconds); }
    std::pair<double, double> rank() const { return {seconds(), compute_seconds}; }
  };

  // A host that has it in memory comes before all that must read it, so that caches hold no expert twice.
  std::vector<size_t> homes_of(uint32_t expert) const {
    std::vector<size_t> homes;
    for (const Possession wanted : {Possession::kCached, Possession::kOnDisk}) {
      for (size_t host = 0; host < hosts_.size(); ++host) {
        if (hosts_[host].experts[expert] == wanted) homes.push_back(host);
      }
      if (!homes.empty()) return homes;
    }
    return {0};
  }

  Load cost(uint32_t expert, size_t host) const {
    const DealtHost& rates = hosts_[host];
    const bool was_guessed = !guessed_.empty() && guessed_[expert] == host;
    const double share_to_read = rates.experts[expert] == Possession::kCached ? 0
                                 : was_guessed                                ? kShareLeftOfAGuess
                                                                              : 1;
    return {share_to_read * rates.read_seconds, expert_work(rows_[expert]) * rates.compute_seconds +
                                                    static_cast<double>(rows_[expert]) * rates.send_seconds};
  }

  void place(uint32_t expert, size_t host) {
    if (const size_t old = deal_[expert]; old != kNoHost) loads_[old] = loads_[old] - cost(expert, old);
    loads_[host] = loads_[host] + cost(expert, host);
    deal_[expert] = static_cast<uint8_t>(host);
  }

  size_t busiest() const { return std::ranges::max_element(loads_, {}, &Load::seconds) - loads_.begin(); }

  // Moves one expert off this host, and another off the one that takes it if that is needed, and so on.
  bool relieve(size_t host) {
    std::vector<bool> was_tried(hosts_.size());
    return make_room(host, {}, loads_[host].seconds() * (1 - 1e-9), was_tried);
  }

  // Whether the host can take on `more` and stay below the limit. It makes the moves that this takes.
  bool make_room(size_t host, Load more, double limit_seconds, std::vector<bool>& was_tried) {
    was_tried[host] = true;
    for (const bool takes_chains : {false, true}) {
      for (const auto& [expert, homes] : needed_) {
        if (deal_[expert] != host || (loads_[host] + more - cost(expert, host)).seconds() >= limit_seconds) continue;
        for (const size_t taker : homes) {
          if (was_tried[taker]) continue;
          if (takes_chains ? needed_.size() <= kMostExpertsForChains &&
                                 make_room(taker, cost(expert, taker), limit_seconds, was_tried)
                           : (loads_[taker] + cost(expert, taker)).seconds() < limit_seconds) {
            place(expert, taker);
            return true;
          }
        }
      }
    }
    return false;
  }

  std::span<const DealtHost> hosts_;
  const Deal& guessed_;
  std::vector<size_t> rows_;
  Deal deal_;
  std::vector<Needed> needed_;
  std::vector<Load> loads_;
};

}  // namespace

Dealing deal_experts(std::span<const DealtHost> hosts, std::span<const uint32_t> chosen, const Deal& guessed) {
  return Dealer(hosts, chosen, guessed).deal();
}

}  // namespace millrace
