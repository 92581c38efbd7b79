#include "cache_study.h"

#include <algorithm>
#include <limits>
#include <queue>
#include <utility>

#include "storage/checkpoint/layout.h"

namespace millrace {
namespace {

class Tally {
 public:
  void add(const LayerTurn& turn, size_t hits) {
    all_.add(hits, turn.needed.size());
    if (turn.pass_rows == 1) one_row_.add(hits, turn.needed.size());
  }
  HitRates rates() const { return {all_.rate(), one_row_.rate()}; }

 private:
  struct Count {
    size_t hits = 0;
    size_t needs = 0;

    void add(size_t more_hits, size_t more_needs) {
      hits += more_hits;
      needs += more_needs;
    }
    double rate() const { return static_cast<double>(hits) / static_cast<double>(std::max<size_t>(needs, 1)); }
  };

  Count all_;
  Count one_row_;
};

// Items are the numbers below `items`. The cached ones form a circular list, oldest first, whose end marker is `items`.
class Lru {
 public:
  Lru(size_t items, size_t slots) : end_(static_cast<uint32_t>(items)), free_slots_(slots), links_(items + 1) {
    links_[end_] = {end_, end_};
  }

  // Returns the hits.
  size_t serve(const LayerTurn& turn, uint32_t first_item) {
    missed_.clear();
    for (const ExpertDemand& demand : turn.needed) {
      const uint32_t item = first_item + demand.expert;
      if (links_[item].newer == kAbsent) {
        missed_.push_back(item);
      } else {
        remove(item);
        append(item);
      }
    }
    for (const uint32_t item : missed_) {
      append(item);
      if (free_slots_ == 0) {
        remove(links_[end_].newer);
      } else {
        --free_slots_;
      }
    }
    return turn.needed.size() - missed_.size();
  }

 private:
  static constexpr uint32_t kAbsent = std::numeric_limits<uint32_t>::max();

  struct Links {
    uint32_t older = kAbsent;
    uint32_t newer = kAbsent;
  };

  void remove(uint32_t item) {
    links_[links_[item].older].newer = links_[item].newer;
    links_[links_[item].newer].older = links_[item].older;
    links_[item] = {};
  }

  void append(uint32_t item) {
    links_[item] = {links_[end_].older, end_};
    links_[links_[end_].older].newer = item;
    links_[end_].older = item;
  }

  uint32_t end_;
  size_t free_slots_;
  std::vector<Links> links_;
  std::vector<uint32_t> missed_;
};

uint32_t first_item_of(const RouteTrace& trace, size_t layer) {
  return static_cast<uint32_t>(layer * trace.config.moe.experts);
}

size_t item_count(const RouteTrace& trace) { return trace.config.layers() * trace.config.moe.experts; }

// For every needed expert of every turn, in order: the next turn that needs it, or the number of turns if none does.
std::vector<uint32_t> next_turns(const RouteTrace& trace) {
  std::vector<uint32_t> next_of_item(item_count(trace), static_cast<uint32_t>(trace.turns.size()));
  std::vector<uint32_t> next;
  for (size_t index = trace.turns.size(); index-- > 0;) {
    const LayerTurn& turn = trace.turns[index];
    for (size_t need = turn.needed.size(); need-- > 0;) {
      const uint32_t item = first_item_of(trace, turn.layer) + turn.needed[need].expert;
      next.push_back(std::exchange(next_of_item[item], static_cast<uint32_t>(index)));
    }
  }
  std::reverse(next.begin(), next.end());
  return next;
}

}  // namespace

void RouteTrace::add_pass(RouteGenerator& generator, size_t first_position, size_t rows) {
  std::vector<uint32_t> picks;
  for (size_t layer = config.dense_layers; layer < config.layers(); ++layer) {
    picks.clear();
    for (size_t row = 0; row < rows; ++row) {
      const std::vector<uint32_t> routes = generator.routes(layer, first_position + row);
      picks.insert(picks.end(), routes.begin(), routes.end());
    }
    std::sort(picks.begin(), picks.end());
    LayerTurn turn{static_cast<uint32_t>(layer), static_cast<uint32_t>(rows)};
    for (const uint32_t expert : picks) {
      if (turn.needed.empty() || turn.needed.back().expert != expert) turn.needed.push_back({expert, 0});
      ++turn.needed.back().rows;
    }
    turns.push_back(std::move(turn));
  }
}

RouteTrace decode_trace(const ModelConfig& config, uint64_t seed, size_t tokens, size_t first_position) {
  RouteGenerator generator(config, seed);
  RouteTrace trace{config};
  for (size_t token = 0; token < tokens; ++token) trace.add_pass(generator, first_position + token, 1);
  return trace;
}

RouteTrace mixed_trace(const ModelConfig& config, uint64_t seed, size_t requests) {
  constexpr size_t kPromptRows = 256;
  constexpr size_t kReplyTokens = 64;
  constexpr size_t kWideRows = 64;
  constexpr size_t kTokensBetweenWidePasses = 16;
  RouteGenerator generator(config, seed);
  RouteTrace trace{config};
  size_t other_position = requests * RouteGenerator::kTextPositions;
  for (size_t request = 0; request < requests; ++request) {
    const size_t start = request * RouteGenerator::kTextPositions;
    trace.add_pass(generator, start, kPromptRows);
    for (size_t token = 1; token <= kReplyTokens; ++token) {
      trace.add_pass(generator, start + kPromptRows + token - 1, 1);
      if (token % kTokensBetweenWidePasses != 0) continue;
      trace.add_pass(generator, other_position, kWideRows);
      other_position += kWideRows;
    }
  }
  return trace;
}

UsageCounts usage_of(const RouteTrace& trace) {
  UsageCounts counts(trace.config);
  for (const LayerTurn& turn : trace.turns) {
    for (const ExpertDemand& demand : turn.needed) counts.add(turn.layer, demand.expert, demand.rows);
  }
  return counts;
}

size_t slots_in(const ModelConfig& config, uint64_t cache_bytes) {
  return cache_bytes / expert_layout(config.moe).size_bytes;
}

HitRates replay_policy(const RouteTrace& trace, size_t slots, const UsageCounts& earlier_runs) {
  CachePolicy policy(trace.config, slots, earlier_runs);
  Tally tally;
  std::vector<ExpertKey> missed;
  for (const LayerTurn& turn : trace.turns) {
    policy.observe(turn.layer, turn.needed, turn.pass_rows);
    missed.clear();
    for (const ExpertDemand& demand : turn.needed) {
      if (!policy.contains({turn.layer, demand.expert})) missed.push_back({turn.layer, demand.expert});
    }
    for (const ExpertKey key : missed) policy.offer(key);
    tally.add(turn, turn.needed.size() - missed.size());
  }
  return tally.rates();
}

HitRates replay_lru(const RouteTrace& trace, size_t slots) {
  Lru cache(item_count(trace), slots);
  Tally tally;
  for (const LayerTurn& turn : trace.turns) tally.add(turn, cache.serve(turn, first_item_of(trace, turn.layer)));
  return tally.rates();
}

HitRates replay_layer_lru(const RouteTrace& trace, size_t slots) {
  const size_t layers = trace.config.routed_layers();
  std::vector<Lru> caches;
  caches.reserve(layers);
  for (size_t layer = 0; layer < layers; ++layer) {
    caches.emplace_back(trace.config.moe.experts, (slots + layer) / layers);
  }
  Tally tally;
  for (const LayerTurn& turn : trace.turns) {
    tally.add(turn, caches[turn.layer - trace.config.dense_layers].serve(turn, 0));
  }
  return tally.rates();
}

HitRates replay_optimum(const RouteTrace& trace, size_t slots) {
  const std::vector<uint32_t> next = next_turns(trace);
  // A cached expert is stored as the number of the turn that next needs it. Entries for past turns need no removal,
  // since they are smaller than every live one and so never reach the top.
  std::priority_queue<uint32_t> latest_first;
  std::vector<uint32_t> held_for_turn(trace.turns.size() + 1);
  size_t held = 0;
  size_t need = 0;
  Tally tally;
  for (size_t index = 0; index < trace.turns.size(); ++index) {
    const LayerTurn& turn = trace.turns[index];
    tally.add(turn, held_for_turn[index]);
    held -= held_for_turn[index];
    for (const size_t end = need + turn.needed.size(); need < end; ++need) {
      if (held < slots) {
        ++held;
      } else if (slots > 0 && next[need] < latest_first.top()) {
        --held_for_turn[latest_first.top()];
        latest_first.pop();
      } else {
        continue;
      }
      latest_first.push(next[need]);
      ++held_for_turn[next[need]];
    }
  }
  return tally.rates();
}

}  // namespace millrace
