#include "measure/route_generator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace millrace {
namespace {

// A pick repeats an expert of an earlier position, or else is drawn by popularity. These five are fitted.
constexpr double kRepeatChance = 0.67;
constexpr double kLagExponent = 1.35;
constexpr double kLagOffset = -0.35;
constexpr double kPopularityFall = 3.5;  // From the first rank to the last, in powers of e.
constexpr size_t kLongestLag = 256;

// A prediction's published precision at three ranks of 16. Ranks between them are interpolated.
constexpr double kFirstPrecision = 0.92;
constexpr double kFourthPrecision = 0.80;
constexpr double kLastPrecision = 0.28;
// What is left of it where a residual block starts, for a recall of 20%.
constexpr double kBlockStartFactor = 1.0 / 3;

constexpr int kDrawsBeforeScan = 16;

enum class Purpose : uint8_t { kPopularity, kRoutes, kPrediction };

Random random_for(uint64_t seed, Purpose purpose, size_t layer, size_t position) {
  return {Random(seed, static_cast<uint64_t>(purpose) * kMaxLayers + layer).next(), position};
}

size_t draw_index(const std::vector<double>& running_sums, Random& random) {
  const double point = random.uniform() * running_sums.back();
  return static_cast<size_t>(std::upper_bound(running_sums.begin(), running_sums.end() - 1, point) -
                             running_sums.begin());
}

void shuffle(std::vector<uint32_t>& values, Random& random) {
  for (size_t left = values.size(); left > 1; --left) std::swap(values[left - 1], values[random.below(left)]);
}

bool holds(const std::vector<uint32_t>& values, uint32_t value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

// Ranks count from 0 and are stretched to the released model's 16.
double precision_at(size_t rank, size_t ranks) {
  const double of_16 = ranks == 1 ? 0 : 15 * static_cast<double>(rank) / static_cast<double>(ranks - 1);
  return of_16 <= 3 ? std::lerp(kFirstPrecision, kFourthPrecision, of_16 / 3)
                    : std::lerp(kFourthPrecision, kLastPrecision, (of_16 - 3) / 12);
}

}  // namespace

RouteGenerator::RouteGenerator(const ModelConfig& config, uint64_t seed)
    : seed_(seed),
      experts_(config.moe.experts),
      experts_per_token_(config.moe.experts_per_token),
      layers_per_block_(config.layers_per_block),
      by_popularity_(config.layers(), std::vector<uint32_t>(experts_)) {
  require(experts_per_token_ >= 1 && experts_per_token_ <= experts_, "a token is routed to some of the experts");
  require(layers_per_block_ >= 1, "a residual block has layers");
  for (size_t lag = 1; lag <= kLongestLag; ++lag) {
    lag_sums_.push_back(std::pow(static_cast<double>(lag) + kLagOffset, -kLagExponent));
  }
  for (size_t rank = 0; rank < experts_; ++rank) {
    rank_sums_.push_back(std::exp(-kPopularityFall * static_cast<double>(rank) / static_cast<double>(experts_)));
  }
  std::partial_sum(lag_sums_.begin(), lag_sums_.end(), lag_sums_.begin());
  std::partial_sum(rank_sums_.begin(), rank_sums_.end(), rank_sums_.begin());
  for (size_t layer = 0; layer < by_popularity_.size(); ++layer) {
    Random random = random_for(seed_, Purpose::kPopularity, layer, 0);
    std::iota(by_popularity_[layer].begin(), by_popularity_[layer].end(), 0);
    shuffle(by_popularity_[layer], random);
  }
}

std::vector<uint32_t> RouteGenerator::routes(size_t layer, size_t position) {
  const uint32_t* first = text_through(layer, position).data() + position % kTextPositions * experts_per_token_;
  return {first, first + experts_per_token_};
}

std::vector<uint32_t> RouteGenerator::prediction(size_t layer, size_t position) {
  const Text& text = text_through(layer, position);
  Random random = random_for(seed_, Purpose::kPrediction, layer, position);
  std::vector<uint32_t> taken = routes(layer, position);
  shuffle(taken, random);
  const double factor = layer % layers_per_block_ == 0 ? kBlockStartFactor : 1;

  std::vector<uint32_t> guesses = taken;
  for (size_t rank = 0; rank < guesses.size() && taken.size() < experts_; ++rank) {
    if (random.uniform() < factor * precision_at(rank, guesses.size())) continue;
    // A wrong guess is an expert that might have been picked.
    guesses[rank] = draw(layer, text, position % kTextPositions, taken, random);
    taken.push_back(guesses[rank]);
  }
  return guesses;
}

const RouteGenerator::Text& RouteGenerator::text_through(size_t layer, size_t position) {
  require(layer < by_popularity_.size(), "routes are generated for a layer of the model");
  Text& text = texts_[{layer, position / kTextPositions}];
  const size_t start = position - position % kTextPositions;
  std::vector<uint32_t> picks;
  for (size_t next = text.size() / experts_per_token_; next <= position - start; ++next) {
    Random random = random_for(seed_, Purpose::kRoutes, layer, start + next);
    picks.clear();
    while (picks.size() < experts_per_token_) picks.push_back(draw(layer, text, next, picks, random));
    std::sort(picks.begin(), picks.end());
    text.insert(text.end(), picks.begin(), picks.end());
  }
  return text;
}

uint32_t RouteGenerator::draw(size_t layer, const Text& text, size_t position, const std::vector<uint32_t>& taken,
                              Random& random) const {
  uint32_t expert = 0;
  for (int attempt = 0; attempt < kDrawsBeforeScan; ++attempt) {
    const size_t lag = 1 + draw_index(lag_sums_, random);
    if (random.uniform() < kRepeatChance && lag <= position) {
      expert = text[(position - lag) * experts_per_token_ + random.below(experts_per_token_)];
    } else {
      expert = by_popularity_[layer][draw_index(rank_sums_, random)];
    }
    if (!holds(taken, expert)) return expert;
  }
  // Only where a token takes most of the experts.
  while (holds(taken, expert)) expert = static_cast<uint32_t>((expert + 1) % experts_);
  return expert;
}

namespace {

using Table = std::vector<std::vector<uint16_t>>;  // [layer]: the experts of one position after another.
static_assert(kMaxExperts <= 1 << 16);

RouteInjection::Source source_of(Table table, size_t experts_per_token) {
  return [shared = std::make_shared<const Table>(std::move(table)), experts_per_token](size_t layer, size_t position) {
    require((position + 1) * experts_per_token <= shared->at(layer).size(), "a position's routes were tabulated");
    const uint16_t* first = &(*shared)[layer][position * experts_per_token];
    return std::vector<uint32_t>(first, first + experts_per_token);
  };
}

}  // namespace

RouteInjection tabulate_routes(const ModelConfig& config, uint64_t seed, size_t first_position, size_t positions,
                               ThreadPool& pool, size_t texts) {
  const size_t text_stride = round_up(first_position + positions, RouteGenerator::kTextPositions);
  Table routes(config.layers());
  Table predictions(config.layers());
  pool.for_each(config.routed_layers(), [&](size_t task, size_t) {
    const size_t layer = config.dense_layers + task;
    RouteGenerator generator(config, seed);
    for (size_t index = 0; index < texts * positions; ++index) {
      const size_t position = index / positions * text_stride + first_position + index % positions;
      for (const uint32_t expert : generator.routes(layer, position)) routes[layer].push_back(expert);
      for (const uint32_t expert : generator.prediction(layer, position)) predictions[layer].push_back(expert);
    }
  });
  return {source_of(std::move(routes), config.moe.experts_per_token),
          source_of(std::move(predictions), config.moe.experts_per_token), positions};
}

}  // namespace millrace
